"""The store commands, run by Windows' Python. `test_stores.py` starts this file."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from mlflow import MlflowClient

from monai_ddp_ext.tracking import check_store, repair_store, restore_store
from monai_ddp_ext.tracking.filestore.layout import local_path
from monai_ddp_ext.tracking.repair import changes
from tests.tracking.damages import DAMAGES, NEXT, NEXT_LINE
from tests.tracking.stores import LATE, Store, age, snapshot

# Links need a privilege on Windows, and its file names are always text.
IMPOSSIBLE = {"broken link", "link to a run", "name that is not text"}


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "Übung 1" / "mlruns")


def points_in(uri):
    client = MlflowClient(uri)
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    return {
        (run.info.run_id, key, point.timestamp, repr(point.value), point.step)
        for run in runs
        for key in run.data.metrics
        for point in client.get_metric_history(run.info.run_id, key)
    }


def command(*words):
    done = subprocess.run([sys.executable, "-m", "monai_ddp_ext", "mlflow", *map(str, words)], capture_output=True)
    assert b"Traceback" not in done.stderr, done.stderr
    return done.returncode


def test_this_system_renames_no_open_file(store):
    with store.loss.open("rb"), pytest.raises(PermissionError):
        os.replace(store.meta, store.loss)


@pytest.mark.parametrize("name", [name for name in DAMAGES if name not in IMPOSSIBLE])
def test_damage_is_named_repaired_and_restored(name, store):
    kinds, damage = DAMAGES[name]
    damage(store)
    before = snapshot(age(store.root))
    assert {finding.kind for finding in check_store(store.root).damage} == set(kinds.split())
    assert repair_store(store.root).left == [] and check_store(store.root).damage == []
    restore_store(store.root)
    assert snapshot(store.root) == before
    assert repair_store(age(store.root)).ok
    assert points_in(store.root.as_uri()) == store.points


def test_each_command(store):
    store.log(f"{LATE}")
    store.move("訓練 mlruns")  # Not in the console's code page.
    before, database = snapshot(age(store.root)), store.root.with_name("mlflow.db")
    assert [command(name, store.root) for name in ("check", "repair", "check")] == [1, 0, 0]
    assert command("restore", store.root.as_uri()) == 0 and snapshot(store.root) == before
    assert command("migrate", store.root, "--to", database) == 0
    assert points_in(f"sqlite:///{database}") == store.points


def test_a_store_that_mlflow_wrote_here_is_sound(tmp_path):
    client = MlflowClient((tmp_path / "mlruns").as_uri())
    run = client.create_run("0").info.run_id
    client.log_metric(run, "val/dice", 0.5)
    client.log_text(run, "note", "note.txt")
    client.set_terminated(run)
    report = check_store(tmp_path / "mlruns")
    assert (report.damage, report.points) == ([], 1)


def test_a_file_that_another_program_holds_is_left_until_it_is_closed(store):
    store.log(f"{LATE}")
    before = snapshot(age(store.root))
    with store.loss.open("rb"):
        (left,) = repair_store(store.root).left
    assert "close any program that has it open" in left.detail and snapshot(store.root) == before
    assert repair_store(store.root).ok and points_in(store.root.as_uri()) == store.points


@pytest.mark.parametrize("has_links", [True, False])
def test_a_point_that_is_written_during_the_repair_is_kept(store, monkeypatch, has_links):
    def refuse(*_, **__):
        raise OSError("this file system has no hard links")

    def keep_then_write(self, path, entry):
        keep(self, path, entry)
        monkeypatch.setattr(changes.Changer, "_keep", keep)
        with path.open("ab") as file:
            file.write(NEXT_LINE.encode())

    keep = changes.Changer._keep
    store.log("no point\n", NEXT)
    monkeypatch.setattr(changes.Changer, "_keep", keep_then_write)
    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    assert repair_store(age(store.root)).ok == has_links
    assert repair_store(age(store.root)).ok and points_in(store.root.as_uri()) == store.points


@pytest.mark.parametrize(
    ("uri", "path"),
    [
        ("file:///C:/My%20runs/mlruns", r"C:\My runs\mlruns"),
        (r"file://C:\runs", r"C:\runs"),
        ("FILE:c:/runs", r"C:\runs"),
        ("file://localhost/C:/runs", r"C:\runs"),
        ("file://server/share/mlruns", r"\\server\share\mlruns"),
        ("file:////server/share/mlruns", r"\\server\share\mlruns"),
        ("C:/runs", r"C:\runs"),
    ],
)
def test_a_location_as_users_write_it(uri, path):
    assert local_path(uri) == Path(path)
