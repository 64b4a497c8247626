"""`monai-ddp mlflow`: exit codes, messages and the forms in which people give a store."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from monai_ddp_ext.cli import main
from tests.tracking.stores import LATE, LIVER, RUN, Store, put, snapshot

LOSS = f"{LIVER}/{RUN}/metrics/loss"


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "my [red] runs #1" / "mlruns")


def mlflow(*words):
    return CliRunner().invoke(main, ["mlflow", *map(str, words)], catch_exceptions=False)


def test_check_repair_and_restore(store, tmp_path):
    assert mlflow("check", store.root).stdout == "No damage in 2 experiments, 2 runs and 20 points.\n"
    store.log(f"\x1b[2J\n\n\n{LATE} 0.5")
    before = snapshot(store.root)
    check = mlflow("check", store.root)
    assert check.exit_code == 1 and "\x1b" not in check.stdout and "[red]" in check.stdout
    assert f"{LOSS}:7-8: a blank line\n    Repair would: remove it." in check.stdout
    assert f"{LOSS}:9: the last line has no line end" in check.stdout

    repair = mlflow("repair", store.root, "--quarantine", tmp_path / "kept")
    assert repair.exit_code == 0 and "Repaired 3 problems in 1 file" in repair.stdout
    assert mlflow("check", store.root).exit_code == 0
    assert mlflow("restore", store.root).exit_code == 2
    assert mlflow("restore", store.root, "--quarantine", tmp_path / "kept").exit_code == 0
    assert snapshot(store.root) == before


def test_reports_as_json(store):
    store.log(f"{LATE}")
    (finding,) = json.loads(mlflow("check", "--json", store.root).stdout)["damage"]
    assert (finding["kind"], finding["path"], finding["line"]) == ("cut_line", LOSS, 6)
    report = json.loads(mlflow("repair", "--json", store.root).stdout)
    assert report["ok"] and report["repaired"] == [finding] and report["quarantine"].endswith("repair-0001")
    assert json.loads(mlflow("restore", "--json", store.root).stdout)["restored"] == [LOSS]


def test_damage_that_is_left_and_a_refused_restore_exit_with_1(store):
    store.log(f"{LATE}")
    (store.run / "artifacts").rename(store.root.parent / "gone")
    (store.run / "artifacts").symlink_to("/unmounted/disk")
    repair = mlflow("repair", store.root)
    assert repair.exit_code == 1 and "a link to a folder that is not there\n    NOT repaired" in repair.stdout
    store.log(f"{LATE} 0.5 5\n")
    restore = mlflow("restore", store.root)
    assert restore.exit_code == 1 and f"{LOSS} has changed since" in restore.stderr


def test_migrate(store, tmp_path, monkeypatch):
    store.log(f"{LATE} inf 5\n{LATE}")
    monkeypatch.chdir(tmp_path)
    first = mlflow("migrate", store.root, "--to", "runs.db")
    assert first.exit_code == 0 and "Migrating: " in first.stderr
    for phrase in (f"{LOSS}:7", "Infinite values", "2 runs, 21 points", f"sqlite:///{tmp_path}/runs.db"):
        assert phrase in first.stdout
    second = json.loads(mlflow("migrate", store.root, "--to", "sqlite:///runs.db", "--json").stdout)
    assert second["ok"] and second["added"] == {"experiment": 0, "run": 0, "point": 0}


def test_a_store_as_people_type_it(store, monkeypatch):
    monkeypatch.chdir(store.root.parent)
    monkeypatch.setenv("HOME", str(store.root.parent))
    uri = store.root.as_uri()
    uris = [uri, f" {uri}/\n", uri.replace("file://", "FILE:"), uri.replace("://", "://localhost"), "file:./mlruns"]
    for form in ("mlruns", "./mlruns/", "mlruns ", "~/mlruns", *uris):
        assert mlflow("check", form).exit_code == 0, form


@pytest.mark.parametrize("command", [["check"], ["repair"], ["restore"], ["migrate", "--to", "x.db"]])
def test_what_is_no_store_is_refused_untouched(command, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(tmp_path / "cases" / "001" / "meta.yaml", "patient: 1\n")
    put(tmp_path / "cases" / ".git" / "HEAD", "ref")
    (tmp_path / "cases" / "002").mkdir()
    (tmp_path / "empty").mkdir()
    before = snapshot(tmp_path)
    for given, message in {
        "cases": "not an MLflow file store",
        "empty": "not an MLflow file store",
        "absent": "does not exist",
        "": "not a file store",
        "sqlite:///mlflow.db": "not a file store",
        store.meta: "is a file",
        **dict.fromkeys((store.root.parent, store.experiment, store.run), f"Did you mean {store.root}?"),
    }.items():
        result = mlflow(*command, given)
        assert result.exit_code == 2 and message in result.stderr, given
    assert snapshot(tmp_path) == before


def test_check_imports_nothing_heavy(store):
    script = (
        "import sys; from monai_ddp_ext.cli import main; main(['mlflow', 'check', sys.argv[1]], standalone_mode=False)"
    )
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", script, store.root], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "yaml" in imported
    assert not imported & {"mlflow", "torch", "pydantic", "numpy", "sqlite3"}
