"""Repair and restore, judged by both stacks' own MLflow."""

import json
import random
import shutil
from pathlib import Path

import pytest

from monai_ddp_ext.errors import DDPExtError, UsageError
from monai_ddp_ext.tracking import check_store, migrate_store, repair_store, restore_store
from monai_ddp_ext.tracking.filestore.findings import DAMAGE, NOTES
from tests.tracking.damages import DAMAGES
from tests.tracking.stock import StockError
from tests.tracking.stores import LATE, LIVER, RUN, T0, age, append, change, points_of, put, snapshot, swap

# MLflow reads past these, but they hide or garble something that no listing of runs shows.
QUIET = {"experiment copied", "run copied to another experiment", "file for params"}


def view(stock, root):
    try:
        return stock.read(root)
    except StockError as failure:
        return str(failure)


@pytest.mark.parametrize("name", DAMAGES)
@pytest.mark.end_to_end
def test_damage_is_named_repaired_and_restored(name, store, stocks):
    kinds, damage = DAMAGES[name]
    damage(store)
    before = snapshot(age(store.root))
    assert {finding.kind for finding in check_store(store.root).damage} == set(kinds.split())
    assert snapshot(store.root) == before

    assert repair_store(store.root).ok
    assert check_store(store.root).damage == []
    repaired = snapshot(store.root)
    assert repair_store(store.root).damage == [] and snapshot(store.root) == repaired
    restore_store(store.root)
    assert snapshot(store.root) == before

    stock_views = [view(stock, store.root) for stock in stocks.values()]
    assert repair_store(age(store.root)).ok
    views = [stock.read(store.root) for stock in stocks.values()]
    for seen in views:
        assert points_of(seen) == store.points
        assert [run["artifacts"] for run in seen["runs"].values()] == [["model.pt"]] * store.runs
    is_judged = len(stocks) == 2  # Some damage troubles only MLflow 2, and some only MLflow 3.
    assert name in QUIET or not is_judged or stock_views != views, "stock MLflow reads this store right as it is"


def test_a_store_that_mlflow_wrote_is_left_alone(stock):
    root = stock.written()
    before, beside = snapshot(root), sorted(root.parent.iterdir())
    report = repair_store(root.as_uri())
    assert report.damage == [] and (report.experiments, report.runs) == (4, 4)
    assert {note.kind for note in report.notes} == ({"newer_mlflow"} if stock.name == "newest" else set())
    assert snapshot(root) == before and sorted(root.parent.iterdir()) == beside


def test_what_only_the_newer_mlflow_reads_is_a_note(store, older, newest):
    store.log(f"{LATE} 0.5 0 cases 1a2b3c4d\n")
    report = check_store(store.root)
    assert report.ok and [(note.kind, note.line) for note in report.notes] == [("newer_mlflow", 6)]
    assert "malformed" in view(older, store.root) and len(points_of(newest.read(store.root))) == 21


@pytest.mark.parametrize("ending", [b"\r\n", b"\r", b" \n"])
def test_other_line_ends_are_no_damage(ending, store, newest):
    swap(store.loss, b"\n", ending)
    assert check_store(store.root).ok and points_of(newest.read(store.root)) == store.points


def test_folders_that_mlflow_skips_stay(store):
    put(store.root / "plots" / "dice.png", "png")
    put(store.root / ("a" * 32) / "artifacts" / "model.pt", "of a run in a database")
    put(store.experiment / ("b" * 32) / "artifacts" / "model.pt", "of a run in a database")
    put(store.root / "1" / ("c" * 32) / "artifacts" / "model.pt", "of a run in a database")
    shutil.copytree(store.root, store.root.with_name("again")).rename(store.root / "mlruns")
    store.add_experiment("6", "liver")
    report = repair_store(store.root)
    assert report.damage == [] and report.runs == 2
    kinds = ["artifacts_only"] * 3 + ["ignored_folder", "nested_store", "same_name"]
    assert sorted(note.kind for note in report.notes) == kinds


def test_lost_metadata_is_rebuilt_from_the_folder_and_tagged(store, stock):
    put(store.run / "tags" / "mlflow.user", "bo")
    put(store.meta, "")
    put(store.experiment / "meta.yaml", "")
    repair_store(age(store.root))
    seen = stock.read(store.root)
    run = seen["runs"][RUN]
    assert (run["run_name"], run["status"], run["times"]) == ("fold-0f", "KILLED", [T0, T0 + 400])
    assert "the file is empty" in run["tags"]["monai_ddp.repaired"]
    assert seen["experiments"][LIVER][0] == "recovered-407" and "monai_ddp.repaired" in seen["experiments"][LIVER][2]


def test_a_copy_with_points_of_its_own_becomes_a_run(store, stock):
    append(store.copy(store.run, f"{RUN} copy") / "metrics" / "loss", f"{LATE} 0.5 5\n")
    assert repair_store(store.root).ok and check_store(store.root).ok
    assert sorted(len(run["points"]) for run in stock.read(store.root)["runs"].values()) == [10, 10, 11]


def test_a_run_whose_artifacts_are_elsewhere_keeps_its_path(store, tmp_path):
    put(tmp_path / "bulk" / "model.pt", "weights")
    for uri in ((tmp_path / "bulk").as_uri(), "s3://bucket/run", "mlflow-artifacts:/407/run"):
        change(store.meta, artifact_uri=uri)
        assert check_store(store.root).ok
    (store.run / "artifacts" / "model.pt").unlink()
    change(store.meta, artifact_uri="/unmounted/disk")
    assert check_store(store.root).ok


def test_the_older_stock_handler_trains_only_after_repair(store, older):
    store.log(f"{LATE}")
    with pytest.raises(StockError, match="Metric 'loss' is malformed"):
        older("train", store.root.as_uri(), "liver")
    repair_store(store.root)
    older("train", store.root.as_uri(), "liver")
    (fresh,) = (run for run in older.read(store.root)["runs"].values() if run["run_name"] == "fresh")
    assert {point[2] for point in fresh["points"]} == {"0.25", "0.5"}


def spoil(path, rng):
    """Returns whether the damage is of a kind that must show in the bytes."""
    data = path.read_bytes()
    start = rng.randrange(len(data) + 1)
    size = rng.choice([1, 3, 20, 200])
    how = rng.choice(["cut", "empty", "zeros", "noise", "delete"])
    filler = bytes(size) if how == "zeros" else rng.randbytes(size)
    if how == "delete":
        path.unlink()
    else:
        path.write_bytes({"cut": data[:start], "empty": b""}.get(how, data[:start] + filler + data[start + size :]))
    return how != "noise"


def whole_lines(path):
    return set(path.read_bytes().split(b"\n")[:-1]) if path.exists() else set()


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 500), marks=pytest.mark.extended)])
def test_any_file_cut_overwritten_or_emptied(seeds, stock, tmp_path):
    source = stock.written()
    sound = stock.read(source)
    files = sorted(p.relative_to(source) for p in source.rglob("*") if p.is_file() and "artifacts" not in p.parts)
    for seed in seeds:
        rng, root = random.Random(seed), Path(shutil.copytree(source, tmp_path / str(seed) / "mlruns"))
        chosen = rng.sample(files, 8)
        noisy = [path for path in chosen if not spoil(root / path, rng)]
        visible = not any("metrics" in path.parts for path in noisy)
        metrics = [path for path in files if "metrics" in path.parts]
        untouched = {path: whole_lines(root / path) & whole_lines(source / path) for path in metrics}
        before, context = snapshot(age(root)), f"seed {seed}: {[str(path) for path in chosen]}"
        migrated = migrate_store(root, stock.database(root.with_name("mlflow.db")))

        assert repair_store(root).ok and check_store(root).damage == [], context
        seen = view(stock, root)
        assert isinstance(seen, dict), f"{seen}; {context}"
        assert set(seen["runs"]) == set(sound["runs"]), context
        assert all(lines <= whole_lines(root / path) for path, lines in untouched.items()), context
        assert not visible or points_of(seen) <= points_of(sound), context
        in_database = view(stock, root.with_name("mlflow.db"))
        assert isinstance(in_database, dict), f"{in_database}; {context}"
        assert len(points_of(in_database)) == len(points_of(seen)) == migrated.points, context
        if snapshot(root) != before:
            restore_store(root)
        assert {name: state for name, state in snapshot(root).items() if name in before} == before, context
        shutil.rmtree(root.parent)


def test_restore_refuses_a_file_changed_since_and_changes_nothing(store):
    store.log(f"{LATE}")
    put(store.meta, "")
    repair_store(age(store.root))
    append(store.loss, f"{LATE} 0.5 5\n")
    before = snapshot(store.root)
    with pytest.raises(DDPExtError, match="metrics/loss has changed since"):
        restore_store(store.root)
    assert snapshot(store.root) == before


def test_each_restore_undoes_one_repair(store):
    store.log("17")
    first = snapshot(store.root)
    repair_store(store.root)
    put(store.run / "metrics" / "never", "")
    second = snapshot(store.root)
    repair_store(store.root)
    assert restore_store(store.root).restored == [f"{LIVER}/{RUN}/metrics/never"] and snapshot(store.root) == second
    restore_store(store.root)
    assert first.items() < snapshot(store.root).items()
    with pytest.raises(UsageError, match="no repair"):
        restore_store(store.root)


@pytest.mark.parametrize(
    ("spoil_quarantine", "message"),
    [
        (lambda saved, journal: saved.unlink(), "no original"),
        (lambda saved, journal: put(saved, "edited"), "altered"),
        (lambda saved, journal: swap(journal, b'"format": 1', b'"format": 2'), "format 2"),
        (lambda saved, journal: swap(journal, b'"path": "', b'"path": "../'), "Line 2 .* is damaged"),
    ],
)
def test_restore_refuses_a_quarantine_that_it_cannot_trust(spoil_quarantine, message, store):
    store.log("17")
    session = repair_store(store.root).quarantine
    assert json.loads((session / "journal.jsonl").read_text().splitlines()[1])["damage"] == ["cut_line"]
    spoil_quarantine(session / "files" / store.loss.relative_to(store.root), session / "journal.jsonl")
    before = snapshot(store.root)
    with pytest.raises(DDPExtError, match=message):
        restore_store(store.root)
    assert snapshot(store.root) == before


def test_the_manual_has_every_kind():
    manual = (Path(__file__).parents[2] / "docs" / "mlflow.md").read_text()
    assert [kind for kind in (*DAMAGE, *NOTES) if f"`{kind}`" not in manual] == []
