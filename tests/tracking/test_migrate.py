"""Migration, judged by what each stack's own MLflow reads from the database."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from monai_ddp_ext.errors import DDPExtError, UsageError
from monai_ddp_ext.tracking import migrate_store
from monai_ddp_ext.tracking.migrate import database
from tests.tracking.damages import DAMAGES
from tests.tracking.stores import LATE, LIVER, OTHER, RUN, Store, age, change, points_of, put, snapshot


@pytest.fixture
def target(stock, tmp_path):
    return stock.database(tmp_path / "mlflow.db")


@pytest.fixture
def newest_target(newest, tmp_path):
    return newest.database(tmp_path / "mlflow.db")


def rows(path, query):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(query).fetchall()


def with_infinities_clamped(seen):
    for run in seen["runs"].values():
        for point in run["points"]:
            point[2] = point[2].replace("inf", repr(sys.float_info.max))
    return seen


def test_a_new_database_shows_all_that_the_store_did(stock, target, tmp_path):
    source, fresh = stock.written(), tmp_path / "new folder" / "runs.db"
    expected, before = with_infinities_clamped(stock.read(source)), snapshot(source)
    # MLflow moves a deleted experiment to the trash, and then cannot find its artifacts itself.
    next(run for run in expected["runs"].values() if run["run_name"] == "buried")["artifacts"] = ["notes.txt"]
    report = stock("our", "migrate", source, fresh)
    assert stock.read(fresh) == expected and snapshot(source) == before
    assert report["damage"] == []
    assert any("Infinite values" in remark and remark.endswith(": 2.") for remark in report["remarks"])
    assert any("dataset name" in remark for remark in report["remarks"]) == (stock.name == "newest")
    assert rows(fresh, "PRAGMA foreign_key_check") == [] and rows(fresh, "PRAGMA journal_mode") == [("delete",)]
    assert rows(fresh, "SELECT name FROM sqlite_master ORDER BY 1") == rows(
        target, "SELECT name FROM sqlite_master ORDER BY 1"
    )

    assert set(migrate_store(source, fresh).added.values()) == {0} and stock.read(fresh) == expected
    run_id, _ = stock("new_run", report["uri"], "Default", __file__)
    assert run_id in stock.read(fresh)["runs"]
    shutil.rmtree(source / "0" / run_id)


def test_it_carries_every_row_that_mlflows_own_migration_does(newest, newest_target, tmp_path):
    newest("stock_migrate", newest.written(), theirs := tmp_path / "theirs.db")
    migrate_store(newest.written(), newest_target)
    for (table,) in rows(theirs, "SELECT name FROM sqlite_master WHERE type = 'table'"):
        count = f"SELECT count(*) FROM {table}"
        assert rows(newest_target, count) >= rows(theirs, count), table
    assert rows(newest_target, "SELECT * FROM trace_info") == rows(theirs, "SELECT * FROM trace_info")


@pytest.mark.parametrize("name", DAMAGES)
def test_a_damaged_store_is_migrated_as_repair_would_leave_it(name, store, newest, newest_target):
    DAMAGES[name][1](store)
    before = snapshot(age(store.root))
    assert migrate_store(store.root, newest_target).ok and snapshot(store.root) == before
    seen = newest.read(newest_target)
    assert points_of(seen) == store.points
    assert [run["artifacts"] for run in seen["runs"].values()] == [["model.pt"]] * store.runs


def test_a_moved_store_keeps_every_link(stock, target, tmp_path):
    stock("write", (tmp_path / "mlruns").as_uri(), tmp_path)
    migrate_store(tmp_path / "mlruns", target)
    expected = stock.read(target)
    moved = (tmp_path / "mlruns").rename(tmp_path / "from cluster")
    assert stock.read(target) != expected
    for path in (target, stock.database(tmp_path / "second.db")):
        migrate_store(moved, path)
        assert stock.read(path) == expected


def test_a_second_copy_adds_what_is_new_and_keeps_the_users_edits(store, stock, target):
    change(store.meta, status=1, end_time=None)
    uri = migrate_store(store.root, target).uri
    own, _ = stock("new_run", uri, "liver", __file__)
    stock("call", uri, "set_tag", OTHER, "mlflow.runName", "my best")
    stock("call", uri, "delete_run", OTHER)
    stock("call", uri, "rename_experiment", LIVER, "hepatic")

    store.log(f"{LATE} 0.125 5\n", (LATE, 0.125, 5))
    change(store.meta, status=3, end_time=LATE)
    store.add_run("ab" * 16)
    assert migrate_store(store.root, target).added == {"experiment": 0, "run": 1, "point": 11}
    seen = stock.read(target)
    assert {point for point in points_of(seen) if point[0] != own} == store.points
    assert (seen["runs"][RUN]["status"], seen["runs"][RUN]["latest"]["loss"]) == ("FINISHED", "0.125")
    assert (seen["runs"][OTHER]["run_name"], seen["runs"][OTHER]["lifecycle_stage"]) == ("my best", "deleted")
    assert {run["experiment_id"] for run in seen["runs"].values()} == {LIVER}


def test_a_sound_copy_corrects_what_a_torn_one_left_and_not_the_reverse(store, newest, newest_target):
    files = {path: path.read_bytes() for path in (store.meta, store.experiment / "meta.yaml")}
    for content in ("torn", "sound", "torn"):
        for path, whole in files.items():
            put(path, whole if content == "sound" else "")
        migrate_store(age(store.root), newest_target)
    seen = newest.read(newest_target)
    assert seen["runs"][RUN]["status"] == "FINISHED" and "monai_ddp.repaired" not in seen["runs"][RUN]["tags"]
    assert sorted(name for name, *_ in seen["experiments"].values()) == ["Default", "liver"]


def test_experiments_whose_ids_or_names_are_taken(store, stock, target, tmp_path):
    uri = f"sqlite:///{target}"
    assert [stock("call", uri, "create_experiment", name) for name in ("kidney", "liver", "lung")] == ["1", "2", "3"]
    stock("call", uri, "delete_experiment", "3")
    for number, name, run in (
        ("1", "brain", "aa"),
        ("50", "lung", "bb"),
        ("51", "brain", "cc"),
        ("52", "Default", "dd"),
    ):
        store.add_experiment(number, name)
        store.add_run(run * 16, number)
    for _ in range(2):
        report = migrate_store(store.root, uri)
        seen = stock.read(target)
        homes = {run_id[:2]: seen["experiments"][run["experiment_id"]][0] for run_id, run in seen["runs"].items()}
        assert homes == {"0f": "liver", "e1": "liver", "aa": "brain", "bb": "lung (50)", "cc": "brain", "dd": "Default"}
        assert len(seen["experiments"]) == 6 and any("joins 'liver'" in remark for remark in report.remarks)


def test_what_sqlite_cannot_hold_is_counted(store, newest_target):
    store.log(f"{LATE} 0.5 5\n{LATE} 0.5 5\n{LATE} 0.5 {2**63}\n")
    report = migrate_store(store.root, newest_target)
    assert report.added["point"] == 21
    assert sorted(remark.split()[0] + remark[-4:] for remark in report.remarks) == ["Points: 1.", "Repeated: 1."]


def test_an_older_database_says_what_it_has_no_tables_for(newest, older, tmp_path):
    path = older.database(tmp_path / "older.db")
    report = migrate_store(newest.written(), path)
    assert any("only an MLflow 3 database" in remark for remark in report.remarks)
    assert len(older.read(path)["runs"]) == 4


@pytest.mark.parametrize(
    "fault",
    [
        "AFTER INSERT ON metrics WHEN new.step = 3 BEGIN UPDATE metrics SET value = 9 WHERE rowid = new.rowid; END",
        "BEFORE INSERT ON metrics WHEN new.step = 3 BEGIN SELECT RAISE(IGNORE); END",
        "AFTER INSERT ON params BEGIN DELETE FROM params; END",
    ],
)
def test_a_database_that_returns_something_else_fails_the_migration(fault, store, newest_target):
    rows(newest_target, f"CREATE TRIGGER fault {fault}")
    with pytest.raises(DDPExtError, match="did not return"):
        migrate_store(store.root, newest_target)
    assert rows(newest_target, "SELECT * FROM runs") == []


def test_a_killed_migration_is_completed_by_the_next(store, newest, newest_target):
    script = (
        "import os, sys; from monai_ddp_ext.tracking import migrate_store; "
        "from monai_ddp_ext.tracking.migrate import database; database.TURN_SECONDS = 0; "
        "migrate_store(*sys.argv[1:], progress=lambda phrase: '15 points' in phrase and os._exit(9))"
    )
    assert subprocess.run([sys.executable, "-c", script, store.root, newest_target]).returncode == 9
    assert migrate_store(store.root, newest_target).added["point"] == 5
    assert points_of(newest.read(newest_target)) == store.points


def test_a_locked_database_is_named(store, newest_target, monkeypatch):
    monkeypatch.setattr(database, "BUSY_SECONDS", 0.05)
    with closing(sqlite3.connect(newest_target)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(DDPExtError, match="database is locked"):
            migrate_store(store.root, newest_target)


def test_other_targets_are_refused_untouched(tmp_path):
    store = Store(tmp_path / "mlruns")
    put(tmp_path / "notes.db", "my thesis, not a database" * 10)
    rows(tmp_path / "app.db", "CREATE TABLE patients (name)")
    before = snapshot(tmp_path)
    for to, message in {
        tmp_path / "notes.db": "not an MLflow database",
        tmp_path / "app.db": "not an MLflow database",
        tmp_path: "is a folder",
        Path(store.root, "mlflow.db"): "inside the store",
        "postgresql://db/mlflow": "Give a SQLite file",
        "sqlite:///:memory:": "Give a SQLite file",
        " ": "Give a SQLite file",
    }.items():
        with pytest.raises(UsageError, match=message):
            migrate_store(store.root, to)
    assert snapshot(tmp_path) == before
