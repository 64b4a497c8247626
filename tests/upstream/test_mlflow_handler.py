"""The private parts of MONAI, MLflow and Python that the MLflow handler relies on."""

import inspect
import random
import socket
from importlib import import_module

import pytest
from mlflow import environment_variables
from mlflow.exceptions import MlflowException
from monai.handlers import MLFlowHandler

from monai_ddp_ext.tracking.delivery_client import RANDOM_USERS, connect, delivering


@pytest.mark.parametrize(
    ("method", "calls"),
    [
        ("_default_epoch_log", "self._log_metrics("),
        ("_default_dataset_log", "self._log_dataset("),
        ("iteration_completed", "self._default_iteration_log("),
        ("complete", "self._parse_artifacts("),
        ("_log_dataset", "_get_pandas_dataset_info("),
        ("_log_dataset", "._to_mlflow_entity("),
    ],
)
def test_monais_handler_still_calls_what_we_override_or_borrow(method, calls):
    assert calls in inspect.getsource(getattr(MLFlowHandler, method))


@pytest.mark.parametrize("name", RANDOM_USERS)
def test_mlflow_draws_only_what_a_generator_of_its_own_offers(name):
    module = pytest.importorskip(name)
    assert "import random\n" in inspect.getsource(module)
    connect("http://127.0.0.1")  # makes no request
    assert isinstance(import_module(name).random, random.SystemRandom)


def test_retries_are_off_in_a_delivery_and_nowhere_else():
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        client = connect(f"http://127.0.0.1:{unanswered.getsockname()[1]}")
        before = random.getstate()  # each retry would draw its pause
        with delivering(), pytest.raises(MlflowException):
            client.get_experiment_by_name("any")
    assert random.getstate() == before
    assert environment_variables.MLFLOW_HTTP_REQUEST_MAX_RETRIES.get() > 0
