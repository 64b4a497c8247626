"""Several trainings, one after another, in one process."""

# ruff: noqa: F811

import pytest
from ignite.engine import Engine, Events
from monai.handlers import MLFlowHandler as StockHandler

from monai_ddp_ext.events import attached
from monai_ddp_ext.handlers import MLFlowHandler, ResilienceHandler
from monai_ddp_ext.handlers.mlflow import run as shared
from tests.handlers.test_mlflow import (  # noqa: F401
    counted,
    counting,
    own_folders,
    points,
    runs,
    schema,
    statuses,
    training,
    uri,
)

OPEN = {"close_on_complete": False}


def logged(store):
    """Each run's points, once the process's runs have been closed as at its exit."""
    for run in list(shared._open.values()):
        run.close()
    return [points(store, run) for run in runs(store)]


def evaluator(store, score):
    engine, _ = counting(store, iteration_log=False, **OPEN)
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: engine.state.metrics.update(score()))
    return engine


@pytest.mark.parametrize("name", [None, pytest.param("same", marks=pytest.mark.extended)])
def test_each_fold_has_a_run_where_monai_draws_them_over_each_other(uri, name):
    for kind, experiment in ((StockHandler, "stock"), (MLFlowHandler, "monai_experiment")):
        for _ in range(2):
            training(kind, uri, OPEN | {"run_name": name, "experiment_name": experiment}).run()
    assert len(runs(uri, "stock")) == 1
    assert statuses(uri) == ["FINISHED", "RUNNING"]
    assert [(len(fold["Loss"]), len(fold["val_error"])) for fold in logged(uri)] == [(9, 3)] * 2


@pytest.mark.parametrize("reused", ["handler", "engine"])
def test_a_handler_or_an_engine_that_serves_every_fold(uri, reused):
    engine, handler = counting(uri, **OPEN)
    for cases in ([0, 1], [2, 3, 4]):
        if reused == "handler":
            handler.attach(engine := Engine(lambda engine, _: [float(engine.state.iteration)]))
        engine.run(cases)
    assert logged(uri) == [counted(2), counted(3)]


@pytest.mark.parametrize("names", [(None, None), ("a", "b"), ("a", None)])
def test_one_evaluator_logs_to_the_fold_that_it_follows(uri, names):
    test = evaluator(uri, lambda: {"dice": fold})
    for fold, name in enumerate(names):  # noqa: B007
        counting(uri, run_name=name, **OPEN)[0].run(range(2))
        test.run([0])
    assert logged(uri) == [counted(2) | {"dice": [(1, fold)]} for fold in range(2)]


def test_what_is_no_new_fold_stays_in_the_run(uri):
    evaluator(uri, lambda: {"before": 1}).run([0])
    engine, _ = counting(uri, **OPEN)
    for epochs in (1, 2):  # continued, on a new loader
        engine.run([0, 1], max_epochs=epochs)
    evaluator(uri, lambda: {"after": 1}).run([0])
    counting(uri, tag_name="fine_tuning", **OPEN)[0].run([0])
    (only,) = logged(uri)
    assert only == counted(4) | {name: [(1, 1)] for name in ("before", "after", "fine_tuning")}


def test_a_later_folds_error_leaves_the_earlier_finished(uri):
    first, handler = counting(uri, **OPEN)
    first.run(range(2))
    second, _ = counting(uri, **OPEN)
    second.add_event_handler(Events.ITERATION_COMPLETED(once=1), handler.close)  # not this fold's handler
    second.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        second.run(range(3))
    assert statuses(uri) == ["FINISHED", "FAILED"]


@pytest.mark.parametrize("by_hand", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_a_resumed_fold_continues_its_own_run_and_leaves_the_one_before(uri, tmp_path, by_hand):
    def fold():
        trainer = training(MLFlowHandler, uri, OPEN | {"run_name": None})
        if not by_hand:
            ResilienceHandler(tmp_path / "fold").attach(trainer)
        return trainer, attached([trainer], MLFlowHandler)[0]

    trainer, handler = fold()
    trainer.add_event_handler(Events.EPOCH_STARTED(once=3), lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.run()
    saved = handler.state_dict()
    counting(uri, **OPEN)[0].run(range(2))
    trainer, handler = fold()
    if by_hand:
        handler.load_state_dict(saved)
    trainer.run()
    assert [len(run["Loss"]) for run in logged(uri)] == [9, 2]
    assert statuses(uri) == ["FINISHED", "FINISHED"]
