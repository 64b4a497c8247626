"""The handler on real engines and real stores. `test_mlflow_older.py` runs this file on the older stack too."""

import copy
import inspect
import logging
import math
import multiprocessing
import os
import random
import shutil
import signal
import sqlite3
import time
from types import SimpleNamespace

import monai
import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events
from mlflow import MlflowClient
from monai.bundle import ConfigParser
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import MeanSquaredError, StatsHandler, ValidationHandler, from_engine
from monai.handlers import MLFlowHandler as StockHandler

from monai_ddp_ext.compat.mlflow import refuses_file_stores
from monai_ddp_ext.events import attached
from monai_ddp_ext.handlers import MLFlowHandler, ResilienceHandler, StoreRepairHandler
from monai_ddp_ext.tracking.writer import spool, writer
from monai_ddp_ext.tracking.writer.closing import close_runs, forget_runs
from monai_ddp_ext.tracking.writer.upload import Delivery

LOSS = from_engine(["loss"], first=True)


@pytest.fixture(scope="session")
def schema(tmp_path_factory):
    path = tmp_path_factory.mktemp("schema") / "empty.db"
    MlflowClient(f"sqlite:///{path}").search_experiments()
    return path


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def uri(schema, tmp_path):
    return f"sqlite:///{shutil.copy(schema, tmp_path / 'mlflow.db')}"


def runs(uri, experiment="monai_experiment"):
    client = MlflowClient(uri)
    found = client.get_experiment_by_name(experiment)
    return client.search_runs([found.experiment_id], order_by=["start_time"]) if found else []


def points(uri, run):
    history = MlflowClient(uri).get_metric_history
    return {key: sorted((m.step, m.value) for m in history(run.info.run_id, key)) for key in run.data.metrics}


def statuses(uri):
    return [run.info.status for run in runs(uri)]


def warnings_of(caplog):
    return [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING and "monai_ddp" in r.name]


def counting(uri, **arguments):
    engine = Engine(lambda engine, _: [float(engine.state.iteration)])
    handler = MLFlowHandler(uri, **{"close_on_complete": True} | arguments)
    handler.attach(engine)
    return engine, handler


def counted(steps):
    return {"Loss": [(step, float(step)) for step in range(1, steps + 1)]}


def training(kind, uri, shared=None, trainer=None, evaluator=None, at_start=False):
    """As MONAI Label builds it."""
    torch.manual_seed(0)
    cases = [{"image": torch.rand(2), "label": torch.rand(1)} for _ in range(3)]
    network, loader = torch.nn.Linear(2, 1), monai.data.DataLoader(cases)
    shared = {"tracking_uri": uri, "run_name": "run", "close_on_complete": True} | (shared or {})
    validator = SupervisedEvaluator(
        "cpu",
        loader,
        network,
        key_val_metric={"val_error": MeanSquaredError(output_transform=from_engine(["pred", "label"]))},
        val_handlers=[kind(**shared | {"iteration_log": False} | (evaluator or {}))],
    )
    return SupervisedTrainer(
        *("cpu", 3, loader, network, torch.optim.SGD(network.parameters(), 0.1, 0.9), torch.nn.MSELoss()),
        key_train_metric={"train_error": MeanSquaredError(output_transform=from_engine(["pred", "label"]))},
        train_handlers=[
            ValidationHandler(1, validator, exec_at_start=at_start),
            StatsHandler(name="quiet", iteration_log=False, epoch_log=False),
            kind(**shared | {"output_transform": LOSS} | (trainer or {})),
        ],
    )


def in_child(work, **environment):
    def main():
        os.environ.update(environment)
        work()

    child = multiprocessing.get_context("fork").Process(target=main)
    child.start()
    try:
        child.join()
    finally:
        child.kill()
    return child.exitcode


def supervised(folder, attempt=0, job="one"):
    return {"MONAI_DDP_STATE_DIR": str(folder), "MONAI_DDP_JOB": job, "TORCHELASTIC_RESTART_COUNT": str(attempt)}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at(engine, iteration, handler=None):
    @engine.on(Events.ITERATION_COMPLETED(once=iteration))
    def _():
        (handler or attached([engine], MLFlowHandler)[0])._shared.begin().flush()
        die()

    return engine


def test_takes_monais_arguments_in_monais_order():
    stock, ours = (inspect.signature(kind).parameters for kind in (StockHandler, MLFlowHandler))
    assert list(ours)[: len(stock)] == list(stock)
    assert all(ours[name].default == given.default for name, given in stock.items() if not callable(given.default))


def test_logs_what_monais_handler_logs(uri, tmp_path):
    (note := tmp_path / "note.txt").write_text("kept")
    trainer = {
        "tag_name": "train_loss",
        "optimizer_param_names": ["lr", "momentum"],
        "artifacts": str(note),
        "experiment_param": {"backbone": "linear"},
        "state_attributes": ["best_metric"],
        "iteration_log": lambda _, number: number % 2,
        "dataset_dict": {"train": monai.data.Dataset([{"image": "a.nii"}, {"image": "b.nii"}])},
    }
    evaluator = {"global_epoch_transform": lambda epoch: 10 * epoch, "close_on_complete": False}
    seen = []
    for kind in (StockHandler, MLFlowHandler):
        training(kind, uri, {"experiment_name": kind.__module__}, trainer, evaluator).run()
        (run,) = runs(uri, kind.__module__)
        run = MlflowClient(uri).get_run(run.info.run_id)
        files = [file.path for file in MlflowClient(uri).list_artifacts(run.info.run_id)]
        datasets = [(given.dataset.name, given.dataset.digest) for given in run.inputs.dataset_inputs]
        seen.append((points(uri, run), run.data.params, files, datasets, run.info.status, run.info.run_name))
    assert seen[0] == seen[1]
    assert len(seen[1][0]) == 6


def test_one_training_is_one_run_where_monai_makes_one_an_epoch(uri):
    training(StockHandler, uri, {"experiment_name": "stock"}).run()
    assert len(runs(uri, "stock")) == 3
    trainer, midway = training(MLFlowHandler, uri, at_start=True), []
    trainer.add_event_handler(
        Events.EPOCH_STARTED(once=3), lambda: midway.append(trainer.run.func.__self__.cur_run.info.run_id)
    )
    trainer.add_event_handler(Events.COMPLETED, lambda: midway.extend(statuses(uri)))
    trainer.run()
    (run,) = runs(uri)
    assert midway == [run.info.run_id, "RUNNING"]
    assert run.info.status == "FINISHED"
    assert [step for step, _ in points(uri, run)["val_error"]] == [0, 1, 2, 3]


def test_takes_the_values_that_stop_monais_handler(uri, caplog):
    def run(kind):
        engine = Engine(lambda *_: [None])
        values = {
            "dice": {"liver": torch.tensor(0.5), 2: np.float32(0.25), "none": None},
            "scores": [1, 2],
            "vector": monai.data.MetaTensor([3.0, 4.0]).requires_grad_(),
            "Dice (%)": 5,
            "nan": math.nan,
            "text": "good",
            7: True,
        }
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: engine.state.metrics.update(values))
        kind(
            uri, global_epoch_transform=lambda _: 50.0, close_on_complete=True, experiment_name=kind.__module__
        ).attach(engine)
        engine.run([0], max_epochs=1)

    with pytest.raises(Exception, match=r"list|dict|invalid value"):
        run(StockHandler)
    run(MLFlowHandler)
    logged = points(uri, *runs(uri, MLFlowHandler.__module__))
    assert math.isnan(logged.pop("nan")[0][1])
    expected = {"dice/liver": 0.5, "dice/2": 0.25, "scores/0": 1, "scores/1": 2, "vector/0": 3, "vector/1": 4}
    assert logged == {key: [(50, value)] for key, value in (expected | {"Dice ___": 5, "7": 1}).items()}
    assert len(warnings_of(caplog)) == 2


@pytest.mark.parametrize(("error", "status"), [(ZeroDivisionError, "FAILED"), (KeyboardInterrupt, "KILLED")])
def test_an_error_ends_the_run_and_still_reaches_the_caller(uri, error, status):
    trainer = training(MLFlowHandler, uri)

    @trainer.on(Events.ITERATION_COMPLETED(once=5))
    def _():
        raise error

    with pytest.raises(error):
        trainer.run()
    assert statuses(uri) == [status]
    assert len(points(uri, *runs(uri))["Loss"]) == 5


def test_a_run_stays_open_until_closed_or_the_process_ends(uri):
    engine, handler = counting(uri, close_on_complete=False)
    engine.run(range(3))
    assert handler.client.get_run(handler.cur_run.info.run_id).data.metrics == {"Loss": 3}
    assert copy.deepcopy(handler).cur_run is None
    assert statuses(uri) == ["RUNNING"]
    handler.close()
    assert in_child(lambda: counting(uri, close_on_complete=False)[0].run(range(3))) == 0
    assert statuses(uri) == ["FINISHED", "FINISHED"]


def test_other_ranks_write_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    engine, handler = counting("sqlite:///new.db")
    engine.run(range(3))
    assert handler.state_dict() == {}
    assert not list(tmp_path.iterdir())


def test_as_a_bundle_target_with_loggers_of_its_own_and_forked_loaders(uri):
    target = {"_target_": "monai_ddp_ext.handlers.MLFlowHandler", "tracking_uri": uri, "close_on_complete": True}
    handler = ConfigParser({"handler": target | {"log_system_metrics": True}}).get_parsed_content("handler")
    handler.system_metrics_sampling_interval = 0.01
    handler.dataset_logger = lambda _: handler.client.set_tag(handler.cur_run.info.run_id, "cases", "mine")
    handler.iteration_logger = lambda engine: handler._log_metrics({"own": 1}, engine.state.iteration)
    engine = Engine(lambda *_: time.sleep(0.05))
    handler.attach(engine)
    engine.run(torch.utils.data.DataLoader(range(2), num_workers=2), max_epochs=3)
    (run,) = runs(uri)
    assert points(uri, run)["own"] == [(step, 1) for step in range(1, 7)]
    assert run.data.tags["cases"] == "mine"
    assert "system/cpu_utilization_percentage" in run.data.metrics


def test_the_ddp_decision_becomes_tags(uri):
    from monai_ddp_ext.ddp.analysis.policy import Decision

    engine, _ = counting(uri, iteration_log=False)
    engine.network = SimpleNamespace(decision=Decision("default", "all used", ()))
    changed = Decision("find_unused", "it varies", tuple(f"layer{number}.weight" for number in range(900)))
    engine.add_event_handler(Events.ITERATION_STARTED(once=2), lambda: setattr(engine.network, "decision", changed))
    engine.run(range(3))
    tags = runs(uri)[0].data.tags
    assert (tags["ddp.mode"], tags["ddp.reason"]) == ("find_unused", "it varies")
    assert tags["ddp.unused"].endswith(f" and {900 - tags['ddp.unused'].count('layer')} more")


def test_leaves_the_random_generators_alone(uri):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    counting(uri)[0].run(range(3))
    assert states() == before


def test_sigkill_keeps_the_points_and_the_next_start_closes_the_run(uri):
    def work():
        engine, _ = counting(uri)

        @engine.on(Events.ITERATION_COMPLETED(once=4))
        def _():
            while [run.data.metrics for run in runs(uri)] != [{"Loss": 4}]:  # with no flush
                time.sleep(0.1)
            die()

        engine.run(range(9))

    assert in_child(work) == -signal.SIGKILL
    assert statuses(uri) == ["RUNNING"]
    counting(uri)[0].run(range(2))
    assert statuses(uri) == ["KILLED", "FINISHED"]
    assert [points(uri, run) for run in runs(uri)] == [counted(4), counted(2)]


@pytest.mark.parametrize("call", ["create_run", "log_batch"])
def test_a_kill_between_a_write_and_its_acknowledgement_doubles_nothing(uri, tmp_path, call):
    store = uri if refuses_file_stores() else (tmp_path / "files").as_uri()

    def work():
        engine, handler = counting(store)
        stock = getattr(MlflowClient, call)

        def write_and_die(*args, **kwargs):
            while not secured:
                time.sleep(0.01)
            stock(*args, **kwargs)
            if call == "create_run" or len(args) > 2:
                die()

        secured = []
        setattr(MlflowClient, call, write_and_die)
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: handler._log_metrics({"nan": math.nan}, 1))
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: secured.append(handler.state_dict()))
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: time.sleep(120))
        engine.run(range(5))

    assert in_child(work, **supervised(tmp_path)) == -signal.SIGKILL
    close_runs(tmp_path, "FAILED")
    assert statuses(store) == ["FAILED"]
    logged = points(store, *runs(store))
    assert len(logged.pop("nan")) == 1
    assert logged == counted(5)
    assert not spool.job_home(tmp_path).exists()


def test_a_training_killed_twice_logs_what_one_left_alone_does(uri, tmp_path):
    def train(name, iteration=None):
        # This evaluator gives each of its steps a new value in each epoch.
        evaluator = {"iteration_log": True, "tag_name": "guess", "output_transform": lambda out: out[0]["pred"]}
        shared = {"experiment_name": name, "run_name": f"run_{iteration}"}
        trainer = training(MLFlowHandler, uri, shared, evaluator=evaluator, at_start=True)
        ResilienceHandler(tmp_path / name).attach(trainer)
        (die_at(trainer, iteration) if iteration else trainer).run()

    assert in_child(lambda: train("alone")) == 0
    folder = tmp_path / "killed"
    assert in_child(lambda: train("killed", 5), **supervised(folder)) == -signal.SIGKILL
    close_runs(folder, "KILLED")
    assert runs(uri, "killed")[0].info.status == "KILLED"
    assert in_child(lambda: train("killed", 8), **supervised(folder, job="two")) == -signal.SIGKILL
    assert runs(uri, "killed")[0].info.status == "RUNNING"
    assert in_child(lambda: train("killed"), **supervised(folder, 1, job="two")) == 0
    close_runs(folder, "FINISHED")
    (killed,), (alone,) = runs(uri, "killed"), runs(uri, "alone")
    assert points(uri, killed) == points(uri, alone)
    assert (killed.info.status, killed.info.run_name) == ("FINISHED", "run_5")


def test_a_restart_continues_the_run_without_a_checkpoint_and_a_new_job_does_not(uri, tmp_path):
    def fail():
        engine, _ = counting(uri)
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=3), lambda: 1 / 0)
        engine.run(range(5))

    assert in_child(fail, **supervised(tmp_path)) == 1
    assert "FAILED" not in statuses(uri)
    assert in_child(lambda: counting(uri)[0].run(range(5)), **supervised(tmp_path, 1)) == 0
    assert in_child(fail, **supervised(tmp_path, job="two")) == 1
    forget_runs(tmp_path)
    assert statuses(uri) == ["FINISHED", "KILLED"]
    assert [points(uri, run) for run in runs(uri)] == [counted(5), counted(3)]


@pytest.mark.extended
def test_a_locked_database_stops_monais_handler_and_costs_ours_one_warning(uri, tmp_path, caplog):
    uri += "?timeout=0.1"
    blocker = sqlite3.connect(tmp_path / "mlflow.db", isolation_level=None, timeout=60)

    def lock(engine):
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: blocker.execute("BEGIN EXCLUSIVE"))
        return engine

    stock = Engine(lambda *_: [1.0])
    StockHandler(uri, experiment_name="stock").attach(stock)
    with pytest.raises(Exception, match="database is locked"):
        lock(stock).run(range(5))
    blocker.execute("ROLLBACK")
    engine, handler = counting(uri)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda: handler._shared.begin().flush())

    @lock(engine).on(Events.ITERATION_COMPLETED(once=4))
    def _():
        while not warnings_of(caplog):
            time.sleep(0.05)
        blocker.execute("ROLLBACK")

    engine.run(range(5))
    assert points(uri, *runs(uri)) == counted(5)
    assert len(warnings_of(caplog)) == 1


def test_a_full_disk_loses_nothing(uri, tmp_path):
    import resource

    store = uri if refuses_file_stores() else (tmp_path / "files").as_uri()

    def work():
        engine, handler = counting(store)
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        writer.GRACE = 0.5

        @engine.on(Events.ITERATION_COMPLETED(once=2))
        def _():
            handler._shared.begin().flush()
            resource.setrlimit(resource.RLIMIT_FSIZE, (50, limit[1]))  # inside the third line of a metric file

        @engine.on(Events.ITERATION_COMPLETED(once=6))
        def _():
            own = handler._shared.begin()
            own.flush()
            failed = own._store_fails and own._disk_fails
            resource.setrlimit(resource.RLIMIT_FSIZE, limit)
            writer.GRACE = 60
            assert failed

        engine.run(range(9))

    assert in_child(work) == 0
    assert statuses(store) == ["FINISHED"]
    assert points(store, *runs(store)) == counted(9)


def test_points_past_the_spools_limit_are_counted(uri, monkeypatch, caplog):
    engine, handler = counting(uri)
    monkeypatch.setattr(spool, "MAX_POINTS", 4)
    secured, deliver = [], Delivery.deliver
    monkeypatch.setattr(Delivery, "deliver", lambda self: deliver(self) if secured else False)
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: secured.append(handler.state_dict()))
    engine.run(range(10))
    (run,) = runs(uri)
    assert points(uri, run) == counted(4)
    assert run.data.tags[writer.LOST_TAG] == "6"
    assert "lacks 6 points" in warnings_of(caplog)[-1]


@pytest.fixture
def damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = MlflowClient(uri := (tmp_path / "é x" / "mlruns").as_uri())
    run = client.create_run(client.create_experiment("monai_experiment"))
    client.log_metric(run.info.run_id, "dice", 0.5)
    client.set_terminated(run.info.run_id)
    with next(tmp_path.rglob("dice")).open("a") as file:
        file.write("1700000000000\n")
    return uri


def test_logs_past_a_damaged_or_refused_file_store(damaged, tmp_path):
    with pytest.raises(Exception, match=r"malformed|no longer supports"):
        engine = Engine(lambda *_: [1.0])
        StockHandler(damaged).attach(engine)
        engine.run([0])
    engine, handler = counting(damaged, close_on_complete=False)
    engine.run(range(3))
    assert points(handler.client.tracking_uri, handler.client.get_run(handler.cur_run.info.run_id)) == counted(3)
    handler.close()
    if refuses_file_stores():
        assert len(runs(f"sqlite:///{tmp_path}/é x/mlflow.db")) == 2


def test_the_repair_handler_goes_ahead_of_a_logger_attached_before_it(damaged):
    with pytest.raises(Exception, match="malformed"):
        runs(damaged)
    engine, seen = Engine(lambda *_: [1.0]), []
    engine.add_event_handler(Events.STARTED, lambda: seen.extend(runs(damaged)))
    for store in (damaged, "sqlite:///absent.db", "absent"):
        StoreRepairHandler(store).attach(engine)
    engine.run([0])
    assert [run.data.metrics for run in seen] == [{"dice": 0.5}]
    assert not os.path.exists("absent")
