"""The private parts of MONAI, MLflow and Python that the MLflow handler relies on."""

import io
import logging
import random
import socket
from contextlib import redirect_stdout
from importlib import import_module
from types import SimpleNamespace

import mlflow
import pandas
import pytest
from ignite.engine import Engine
from mlflow import environment_variables
from mlflow.exceptions import MlflowException
from monai.handlers import MLFlowHandler

from monai_ddp_ext.handlers.mlflow.values import metric_key
from monai_ddp_ext.tracking.writer.client import RANDOM_USERS, connect, delivering


def test_monais_handler_logs_through_the_methods_that_we_override(tmp_path):
    calls = []

    class Recording(MLFlowHandler):
        def __init__(self):
            vars(self).update(iteration_logger=None, epoch_logger=None, state_attributes=None, dataset_keys=["image"])
            vars(self).update(global_epoch_transform=int, artifacts=[str(tmp_path)])

        def _default_iteration_log(self, engine):
            calls.append("iteration")

        def _log_metrics(self, metrics, step=None):
            calls.append(metrics)

        def _log_dataset(self, sample_dict, context="train"):
            calls.append((*sample_dict.values(), context))

    (tmp_path / "config.json").touch()
    handler, engine = Recording(), Engine(lambda *_: None)
    engine.state.metrics["dice"] = 0.5
    handler.iteration_completed(engine)
    handler.epoch_completed(engine)
    handler._default_dataset_log({"val": SimpleNamespace(data=[{"image": "a.nii"}])})
    assert calls == ["iteration", {"dice": 0.5}, (["a.nii"], "val")]
    assert handler._parse_artifacts() == [str(tmp_path / "config.json")]


def test_a_dataset_is_described_in_plain_values():
    dataset = mlflow.data.from_pandas(pandas.DataFrame({"images": ["a.nii"]}), name="train")
    assert MLFlowHandler._get_pandas_dataset_info(dataset) == {"train_digest": dataset.digest, "train_samples": 1}
    assert mlflow.entities.Dataset(**dict(dataset._to_mlflow_entity())).digest == dataset.digest


def test_mlflow_takes_the_keys_that_we_make():
    from mlflow.utils.validation import _validate_metric_name

    key = metric_key("dice: liver (left)")
    _validate_metric_name(key)
    assert key.replace(":", "_") == "dice_ liver _left_"


@pytest.mark.parametrize("name", RANDOM_USERS)
def test_mlflow_draws_only_what_a_generator_of_its_own_offers(name):
    pytest.importorskip(name)
    connect("http://127.0.0.1")  # makes no request
    drawn_from = [value for value in vars(import_module(name)).values() if value is random]
    assert not drawn_from


def test_a_run_name_is_not_drawn_from_the_global_generator():
    connect("http://127.0.0.1")
    before = random.getstate()
    assert import_module(RANDOM_USERS[0])._generate_random_name()
    assert random.getstate() == before


def test_retries_are_off_in_a_delivery_and_nowhere_else():
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        client = connect(f"http://127.0.0.1:{unanswered.getsockname()[1]}")
        before = random.getstate()  # each retry would draw its pause
        with delivering(), pytest.raises(MlflowException):
            client.get_experiment_by_name("any")
    assert random.getstate() == before
    assert environment_variables.MLFLOW_HTTP_REQUEST_MAX_RETRIES.get() > 0


def test_mlflow_writes_its_links_through_the_sys_that_we_replace(monkeypatch, caplog):
    client = connect("http://ada:SECRET@127.0.0.1")._tracking_client  # from `mlflow.tracking._tracking_service`
    run = SimpleNamespace(info=SimpleNamespace(experiment_id="1", run_name="one"), data=SimpleNamespace(tags={}))
    monkeypatch.setattr(client.store, "get_run", lambda _: run)
    monkeypatch.setattr(client.store, "update_run_info", lambda *_, **__: None)
    monkeypatch.setattr(logging.getLogger("mlflow"), "propagate", True)  # Early versions log them.
    with redirect_stdout(io.TextIOWrapper(written := io.BytesIO(), "cp1252", write_through=True)):  # with no emoji
        client.set_terminated("abc")
        text = written.getvalue().decode("cp1252") + caplog.text
    assert "127.0.0.1/#/experiments/1/runs/abc" in text and "SECRET" not in text
