"""Items and spools that cannot be delivered, now or ever, beside those that can."""

# ruff: noqa: F811

import json
import os
import resource
import socket
import sqlite3
import sys

import pytest
from ignite.engine import Engine, Events
from mlflow import MlflowClient
from monai.handlers import MLFlowHandler as StockHandler
from sqlalchemy import event

from monai_ddp_ext import notices
from monai_ddp_ext.handlers import MLFlowHandler
from monai_ddp_ext.tracking.writer import closing, set_aside, writer
from monai_ddp_ext.tracking.writer.closing import close_runs
from monai_ddp_ext.tracking.writer.spool import Batch, Header, Point, Spool, find_spools, job_home
from monai_ddp_ext.tracking.writer.upload import Delivery
from tests.handlers.test_mlflow import (  # noqa: F401
    counted,
    counting,
    in_child,
    own_folders,
    points,
    runs,
    schema,
    statuses,
    uri,
    warnings_of,
)
from tests.waiting import wait_until


def kept(folder):
    """What has been set aside anywhere below `folder`."""
    return [json.loads(line) for file in folder.rglob("items.jsonl") for line in file.read_text().splitlines()]


def run_stock(store, **arguments):
    engine = Engine(lambda *_: [1.0])
    StockHandler(store, **arguments).attach(engine)
    engine.run(range(2))


def train_with_validation(store, trainer=None, **validator):
    """Two epochs of three steps. The validator's items are offered between them."""
    engine, handler = counting(store, **trainer or {})
    evaluator, _ = counting(store, iteration_log=False, **validator)
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: (evaluator.run([0]), handler._shared.begin().flush()))
    engine.run(range(3), max_epochs=2)
    return handler._shared.begin()


def left_behind(home, store, name, experiment="monai_experiment", batch=None, **fields):
    spool = Spool(Header(store, experiment, name, name, 1, **fields), [home])
    spool.add(batch or Batch([Point("Loss", 1.0, 1, 1)]))
    spool.save()
    spool.release()
    return spool.folder


@pytest.fixture
def note(tmp_path):
    (path := tmp_path / "note.txt").write_text("kept")
    return path


@pytest.fixture
def make_room(note):
    """The note fits on no disk until this is called. Everything else does."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    os.truncate(note, 2**24 + 1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limit[1]))
    yield (lift := lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit))
    lift()


@pytest.mark.parametrize(
    "location",
    [
        "{}/note.txt/artifacts",
        *(pytest.param(each, marks=pytest.mark.extended) for each in ("s3://bucket/runs", "nowhere://runs")),
    ],
)
def test_an_artifact_that_cannot_be_uploaded_is_named_and_copied(uri, tmp_path, note, caplog, monkeypatch, location):
    monkeypatch.setitem(sys.modules, "boto3", None)  # as where it is not installed
    monkeypatch.setattr(notices, "_senders", [(sent := []).append])
    for name in ("stock", "monai_experiment"):
        MlflowClient(uri).create_experiment(name, location.format(tmp_path))
    with pytest.raises(Exception, match=r"Not a directory|boto3|registered artifact repository"):
        run_stock(uri, experiment_name="stock", artifacts=str(note))
    train_with_validation(uri, artifacts=str(note))
    (run,) = runs(uri)
    assert (points(uri, run), run.info.status) == (counted(6), "FINISHED")
    assert run.data.tags[set_aside.TAG] == f"artifact '{note}'"
    (copy,) = tmp_path.glob("mlflow.db.spool/set-aside/*/files/note.txt")
    (warning,) = warnings_of(caplog)
    assert copy.read_text() == "kept" and str(note) in warning and str(copy.parent.parent) in warning
    assert str(note) in sent[0]["warning"]
    assert find_spools([tmp_path / "mlflow.db.spool"]) == []


def test_a_parameter_that_is_no_text_costs_no_other(uri, tmp_path):
    params = {"case": "sc\udce4n.nii", "backbone": "unet"}  # as `os.listdir` gives a name that is not UTF-8
    with pytest.raises(Exception, match="surrogates"):
        run_stock(uri, experiment_name="stock", experiment_param=params)
    train_with_validation(uri, experiment_param=params)
    (run,) = runs(uri)
    assert (points(uri, run), run.data.params["backbone"]) == (counted(6), "unet")
    (item,) = kept(tmp_path)
    assert (item["format"], item["params"], item["run_id"]) == (1, {"case": params["case"]}, run.info.run_id)


def test_a_step_beyond_64_bits_costs_its_metric_no_other_point(uri, tmp_path):
    engine, handler = counting(uri)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda: handler._log_metrics({"Loss": 7}, 2**63))
    engine.run(range(3))
    assert points(uri, *runs(uri)) == counted(3)
    assert [(value, step) for item in kept(tmp_path) for _, value, _, step, _ in item["points"]] == [(7, 2**63)]


def test_a_name_that_is_refused_is_replaced_by_a_plain_one(uri, tmp_path):
    name = "fold\0 1"
    counting(uri, experiment_name="sc\udce4ns", run_name=name)[0].run(range(3))
    (run,) = runs(uri, "sc_ns")
    assert (run.info.run_name, points(uri, run)) == ("fold_ 1", counted(3))
    assert [item["tags"] for item in kept(tmp_path)] == [{"experiment name": "sc\udce4ns"}, {"run name": name}]


def test_an_unreadable_batch_is_kept_and_the_others_are_delivered(uri, tmp_path):
    folder = left_behind(tmp_path / "mlflow.db.spool", uri, "cut")
    for name, content in (("0000000000-5.batch", '{"points": [["Loss", 0.'), ("0000000000.batch", "[1]")):
        (folder / name).write_text(content)
    counting(uri)[0].run(range(1))
    assert [points(uri, run) for run in runs(uri)] == [counted(1)] * 2
    assert {file.read_text() for file in tmp_path.rglob("files/*.batch")} == {'{"points": [["Loss", 0.', "[1]"}


def test_a_full_artifact_disk_delays_only_the_artifact(uri, tmp_path, note, make_room, caplog, monkeypatch):
    monkeypatch.setattr(writer, "GRACE", 0.3)
    MlflowClient(uri).create_experiment("monai_experiment", (tmp_path / "artifacts").as_uri())
    own = train_with_validation(uri, artifacts=str(note))
    wait_until(lambda: statuses(uri) == ["FINISHED"])
    (run,) = runs(uri)
    assert points(uri, run) == counted(6) and not list(tmp_path.rglob("set-aside"))
    assert [str(note) in text for text in warnings_of(caplog)] == [True, True]
    own.hand_over()  # as though its process had ended
    wait_until(lambda: own.done)
    make_room()
    monkeypatch.setattr(writer, "GRACE", 60)
    counting(uri)[0].run(range(1))
    assert next(tmp_path.glob("artifacts/*/artifacts/note.txt")).read_bytes() == note.read_bytes()
    assert runs(uri)[0].info.end_time == run.info.end_time
    assert not (tmp_path / "mlflow.db.spool").exists()


def test_a_locked_database_sets_nothing_aside(uri, tmp_path):
    spool = Spool(Header(f"{uri}?timeout=0.1", "monai_experiment", "run", "token", 1), [tmp_path / "spools"])
    delivery = Delivery(spool)
    delivery.deliver()
    # The error quotes these values, which read like a refusal.
    spool.add(Batch(params={"error": "Not a directory"}, tags={"hint": "cannot contain NUL"}))
    engine = delivery._client._tracking_client.store.engine

    @event.listens_for(engine, "before_cursor_execute", retval=True)
    def wait_less(connection, cursor, statement, parameters, *_):
        return statement.replace("busy_timeout = 20000", "busy_timeout = 10"), parameters

    blocker = sqlite3.connect(tmp_path / "mlflow.db", isolation_level=None)
    blocker.execute("BEGIN IMMEDIATE")  # Reads still succeed.
    with pytest.raises(Exception, match="database is locked"):
        delivery.deliver()
    blocker.close()
    spool.release()
    heir = Spool.take_over(spool.folder)
    Delivery(heir, doubt=True).deliver()
    (run,) = runs(uri)
    assert (run.data.params, run.data.tags["hint"]) == ({"error": "Not a directory"}, "cannot contain NUL")
    assert kept(tmp_path) == [] and not heir.held


def test_a_parameter_that_a_full_disk_cut_short_arrives_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    store, limit = (tmp_path / "files").as_uri(), resource.getrlimit(resource.RLIMIT_FSIZE)
    spool = Spool(Header(store, "monai_experiment", "run", "token", 1))
    (delivery := Delivery(spool, policy="off")).deliver()
    spool.add(Batch(params={"cases": "a.nii " * 900}))

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limit[1]))
        with pytest.raises(Exception, match="File too large"):
            delivery.deliver()

    assert in_child(fill_the_disk) == 0
    with pytest.raises(Exception, match="Changing param values is not allowed"):
        MlflowClient(store).log_param(spool.header.run_id, "cases", "a.nii " * 900)
    Delivery(spool, doubt=True, policy="off").deliver()
    assert (runs(store)[0].data.params, kept(tmp_path)) == ({"cases": "a.nii " * 900}, [])


def test_an_artifact_that_has_gone_is_named(uri, tmp_path):
    left_behind(job_home(tmp_path), uri, "run", batch=Batch(artifacts=[str(tmp_path / "gone.pt")]))
    close_runs(tmp_path, "FAILED")
    assert statuses(uri) == ["FAILED"]
    assert [item["artifacts"] for item in kept(tmp_path)] == [[str(tmp_path / "gone.pt")]]


def test_a_late_artifact_does_not_bring_back_an_earlier_attempts_end(uri, tmp_path, note):
    left_behind(job_home(tmp_path), uri, "run", batch=Batch(artifacts=[str(note)]))
    left_behind(job_home(tmp_path), uri, "run", attempt=1, continued=True)
    close_runs(tmp_path, "FINISHED")
    (run,) = runs(uri)
    assert (run.info.status, len(MlflowClient(uri).list_artifacts(run.info.run_id))) == ("FINISHED", 1)


def test_a_store_that_never_answers_blocks_no_other(uri, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(closing, "TIME_LIMIT", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        left_behind(job_home(tmp_path), f"http://ada:SECRET@127.0.0.1:{silent.getsockname()[1]}", "stuck")
        left_behind(job_home(tmp_path), uri, "later")
        close_runs(tmp_path, "KILLED")
        wait_until(lambda: statuses(uri) == ["KILLED"], 25)  # sooner than a request gives up
    wait_until(lambda: "run 'stuck'" in caplog.text)
    assert "***@127.0.0.1" in caplog.text and "SECRET" not in caplog.text


def test_the_password_is_hidden_in_a_parameter_that_quotes_the_uri(uri):
    MLFlowHandler(private := "http://ada:SECRET@127.0.0.1")  # never attached, so it makes no request
    params = {"config": {"tracking_uri": private}, "data": "abfss://scans@hospital/ct"}
    counting(uri, experiment_param=params)[0].run([0])
    logged = runs(uri)[0].data.params
    assert (logged["config"], logged["data"]) == ("{'tracking_uri': 'http://***@127.0.0.1'}", params["data"])


def test_with_no_room_to_set_it_aside_an_item_stays_in_the_spool(uri, tmp_path):
    home = tmp_path / "spools"
    folder = left_behind(home, uri, "run", batch=Batch([Point("Loss", 1.0, 1, 1)], {"case": "\udce4"}))
    (home / "set-aside").touch(), (tmp_path / "home").touch()
    spool = Spool.take_over(folder)
    Delivery(spool).deliver()
    spool.release()
    assert points(uri, *runs(uri)) == counted(1)
    assert Spool.take_over(folder).held == Batch(params={"case": "\udce4"})


@pytest.mark.parametrize("by", ["the next training", "the supervisor"])
def test_a_stuck_spool_blocks_no_other_and_waits_for_its_remedy(uri, tmp_path, caplog, by):
    def deliver():
        if by == "the supervisor":
            return close_runs(tmp_path, "KILLED")
        return counting(uri, experiment_name="next")[0].run(range(1))

    client = MlflowClient(uri)
    client.delete_experiment(deleted := client.create_experiment("deleted"))
    home = job_home(tmp_path) if by == "the supervisor" else tmp_path / "mlflow.db.spool"
    stuck = left_behind(home, uri, "stuck", "deleted")
    left_behind(home, uri, "later")
    deliver()
    assert statuses(uri) == ["KILLED"] and stuck.exists()
    (warning,) = warnings_of(caplog)
    assert "'stuck'" in warning and "restore it" in warning
    client.restore_experiment(deleted)
    deliver()
    assert points(uri, *runs(uri, "deleted")) == counted(1) and not stuck.exists()


def test_a_training_that_is_stuck_itself_still_delivers_the_others(uri, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "GRACE", 0.3)
    client = MlflowClient(uri)
    client.delete_experiment(client.create_experiment("deleted"))
    left_behind(tmp_path / "mlflow.db.spool", uri, "earlier")
    engine, handler = counting(uri, experiment_name="deleted")
    engine.run(range(1))
    wait_until(lambda: statuses(uri) == ["KILLED"], 30)
    (own := handler._shared.begin()).hand_over()
    wait_until(lambda: own.done)


def test_a_continued_run_takes_over_the_items_that_were_held(uri, tmp_path, note, make_room):
    client = MlflowClient(uri)
    run = client.create_run(client.create_experiment("monai_experiment", (tmp_path / "artifacts").as_uri()))
    batch = Batch([Point("Loss", 1.0, 1, 1)], artifacts=[str(note)])
    left_behind(tmp_path / "mlflow.db.spool", uri, "run", batch=batch, run_id=run.info.run_id, status="KILLED")
    engine, handler = counting(uri)
    state = {"format": 1, "token": "run", "run_id": run.info.run_id, "name": "run", "started": 1}
    handler.load_state_dict(state | {"lost": 0, "repeats": []})

    @engine.on(Events.EPOCH_COMPLETED)
    def _():
        handler._shared.begin().flush()
        assert points(uri, *runs(uri)) == counted(3)
        make_room()

    engine.run(range(3))
    assert statuses(uri) == ["FINISHED"]
    assert next(tmp_path.glob("artifacts/*/artifacts/note.txt")).read_bytes() == note.read_bytes()
