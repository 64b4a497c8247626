"""What happens to the store before a training."""

import logging
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from monai_ddp_ext.compat.mlflow import refuses_file_stores
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.tracking import check_store, prepare
from monai_ddp_ext.tracking.migrate import database
from monai_ddp_ext.tracking.prepare import prepare_store
from tests.tracking.stores import LATE, Store, points_of, put, snapshot


@pytest.fixture
def quick_schema(newest, monkeypatch):
    """A copy of a schema that MLflow created, in place of seconds of creating another."""

    def create(path):
        with closing(sqlite3.connect(newest.database(path))) as connection, connection:
            connection.execute("DELETE FROM experiments")

    monkeypatch.setattr(database, "create", create)


def test_several_trainings_at_once_repair_and_migrate_once(store, newest, tmp_path):
    store.log(f"{LATE}")
    script = (
        "import logging, sys; logging.basicConfig(level='INFO'); "
        "from monai_ddp_ext.tracking.prepare import prepare_store; print(prepare_store(sys.argv[1])); "
        "assert not {'mlflow', 'torch', 'monai'} & set(sys.modules)"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    trainings = [subprocess.Popen([sys.executable, "-c", script, store.root.as_uri()], **pipes) for _ in range(3)]
    uris, logs = zip(*(training.communicate() for training in trainings), strict=True)
    log = "".join(logs)
    assert [training.returncode for training in trainings] == [0] * 3, log
    assert set(uris) == {f"sqlite:///{tmp_path}/mlflow.db\n"}
    assert (log.count("Repaired"), log.count("Copied 2 runs and 20 points"), log.count("Could not")) == (1, 1, 0)
    assert points_of(newest.read(tmp_path / "mlflow.db")) == store.points


def test_only_changed_history_is_read_again(store, newest, quick_schema, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    uri = prepare_store(str(store.root))
    _, artifact_uri = newest("new_run", uri, "liver", __file__)
    assert artifact_uri.startswith(store.experiment.as_uri())
    caplog.clear()
    assert prepare_store(str(store.root)) == uri and "Copying" not in caplog.text

    store.add_run("ab" * 16)
    prepare_store(str(store.root))
    assert "Copied 1 run and 10 points" in caplog.text and "Repaired" not in caplog.text
    (tmp_path / "mlflow.db").unlink()
    prepare_store(str(store.root))
    assert "Copied 3 runs" in caplog.text


@pytest.mark.parametrize("form", ["{}/a 100%?/mlruns", "sqlite:///{}/a 100%25%3F/mlflow.db"])
def test_a_first_training_gets_a_database_with_artifacts_beside_it(form, newest, quick_schema, tmp_path):
    uri = prepare_store(form.format(tmp_path), experiment="segmentation")
    assert (tmp_path / "a 100%?" / "mlflow.db").is_file()
    for name in ("Default", "segmentation"):
        assert newest("new_run", uri, name, __file__)[1].startswith((tmp_path / "a 100%?" / "mlruns").as_uri())


def test_stores_side_by_side_get_a_database_each(quick_schema, tmp_path):
    assert prepare_store(str(Store(tmp_path / "fold_0").root)) == f"sqlite:///{tmp_path}/fold_0.db"


def test_the_older_stack_keeps_its_repaired_file_store(store, older, tmp_path):
    store.log(f"{LATE}")
    assert older("our", "prepare", store.root.as_uri()) == store.root.as_uri()
    assert check_store(store.root).ok and not (tmp_path / "mlflow.db").exists()
    assert older("our", "prepare", tmp_path / "not yet") == str(tmp_path / "not yet")


def test_allowing_file_stores_in_mlflow_does_not_persuade_monai(monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    assert refuses_file_stores()


def test_check_refuses_by_name_and_off_touches_nothing(store, tmp_path):
    store.log(f"{LATE}")
    before = snapshot(tmp_path)
    with pytest.raises(UsageError, match=r"metrics/loss:6: the last line(.|\n)*monai-ddp mlflow repair"):
        prepare_store(str(store.root), "check")
    assert prepare_store(str(store.root), "off") == str(store.root)
    assert snapshot(tmp_path) == before


def test_check_lets_a_sound_store_through(store, quick_schema):
    assert prepare_store(str(store.root), "check").startswith("sqlite:///")


@pytest.mark.parametrize("uri", ["http://127.0.0.1:1", "postgresql://u:p@db/x", "databricks", "sqlite:///:memory:", ""])
def test_other_uris_come_back_as_they_are(uri, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    assert prepare_store(uri) == uri and snapshot(tmp_path) == {} and not caplog.records


def test_a_locked_database_is_a_warning_and_the_next_training_catches_up(store, newest, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(prepare, "BUSY_SECONDS", 0.05)
    path = newest.database(tmp_path / "mlflow.db")
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert prepare_store(str(store.root)) == f"sqlite:///{path}"
    assert [record.levelname for record in caplog.records if record.levelno > logging.INFO] == ["WARNING"]
    assert "database is locked" in caplog.text
    prepare_store(str(store.root))
    assert points_of(newest.read(path)) == store.points


def test_a_repair_that_cannot_be_made_is_a_warning_and_history_still_moves(store, newest, quick_schema, caplog):
    store.log(f"{LATE}")
    put(store.root.with_name("mlruns.quarantine"), "in the way")
    prepare_store(str(store.root))
    assert "Could not repair" in caplog.text
    assert points_of(newest.read(store.root.with_name("mlflow.db"))) == store.points


def test_a_place_where_nothing_can_be_written_is_a_warning(tmp_path, caplog):
    shutil.copy(__file__, tmp_path / "file")
    assert prepare_store(str(tmp_path / "file" / "mlruns")).startswith("sqlite:///")
    assert "Training goes on" in caplog.text
