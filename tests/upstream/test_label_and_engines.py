"""What the Label door and ResilienceHandler rely on in MONAI Label, MONAI and Ignite, beyond their public API."""

import inspect
import os
import subprocess
from types import SimpleNamespace

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.metrics import Accuracy
from monai.handlers import CheckpointSaver, EarlyStopHandler
from monai.metrics import Cumulative
from monailabel.tasks.train.basic_train import BasicTrainTask
from monailabel.tasks.train.handler import PublishStatsAndModel
from monailabel.utils.async_tasks import utils as background

from monai_ddp_ext.handlers.wiring import add_first, attached
from monai_ddp_ext.label import ResilientTrainTask
from monai_ddp_ext.label.apps import find_app

OVERRIDDEN = (
    "__call__",
    "train",
    "_device",
    "_dataset",
    "_create_network_and_optimizer",
    "_create_trainer",
    "finalize",
)


@pytest.mark.parametrize("method", OVERRIDDEN)
def test_the_stock_task_has_the_methods_that_we_override(method):
    stock, ours = (inspect.signature(getattr(task, method)) for task in (BasicTrainTask, ResilientTrainTask))
    assert list(stock.parameters) == list(ours.parameters)


def test_no_sample_task_overrides_them():
    for path in find_app("radiology").parent.glob("*/lib/trainers/*.py"):
        source = path.read_text()
        if "(BasicTrainTask)" in source:
            assert not [method for method in OVERRIDDEN if f"def {method}(" in source], path


def test_the_server_moves_gpus_from_the_request_into_the_mask(monkeypatch):
    started = {}

    def popen(command, env, **_):
        started.update(command=command, env=env)
        return SimpleNamespace(poll=lambda: 0, returncode=0, stdout=SimpleNamespace(close=lambda: None))

    monkeypatch.setattr(subprocess, "Popen", popen)
    os.environ.update(CUDA_VISIBLE_DEVICES="4,5,6,7", PYTHONPATH="")
    background.run_background_task({"gpus": "2,3"}, "train", debug=True)
    assert started["env"]["CUDA_VISIBLE_DEVICES"] == "2,3"
    assert started["command"][1:3] == ["-m", "monailabel.interfaces.utils.app"]
    assert started["command"][-1] == '{"gpus":"all"}'


def test_the_publishers_attributes():
    publisher = PublishStatsAndModel("stats", "served", "best", 0, "id", "folder", None, None)
    assert (publisher._stats_path, publisher._publish_path, publisher._key_metric_filename) == (
        "stats",
        "served",
        "best",
    )


def test_ignite_runs_a_handler_that_is_added_while_its_event_fires():
    engine, calls = Engine(lambda *_: None), []
    engine.add_event_handler(Events.STARTED, lambda: calls.append("stock"))
    add_first(engine, Events.STARTED, lambda: engine.add_event_handler(Events.STARTED, lambda: calls.append("last")))
    engine.run([0])
    assert calls == ["stock", "last"]


def test_handlers_and_their_state_can_be_found(tmp_path):
    engine = Engine(lambda *_: None)
    saver = CheckpointSaver(tmp_path, {"net": torch.nn.Linear(1, 1)}, save_final=True, final_filename="last.pt")
    stopper = EarlyStopHandler(1, lambda _: 0, engine)
    engine.add_event_handler(Events.EPOCH_COMPLETED(every=2), saver.completed)
    engine.add_event_handler(Events.EPOCH_COMPLETED(every=2), stopper)
    assert attached([engine], CheckpointSaver | EarlyStopHandler) == [saver, stopper]
    assert saver._final_checkpoint.save_handler.filename == "last.pt"
    assert (saver._final_checkpoint._saved, saver._key_metric_checkpoint, saver._interval_checkpoint) == (
        [],
        None,
        None,
    )
    assert "counter" in stopper._handler.state_dict()


def test_metrics_keep_their_totals_where_we_look():
    metric = Cumulative()
    assert metric._buffers is None
    metric._synced_tensors, metric._synced = [torch.ones(2)], True
    assert metric.get_buffer().tolist() == [1, 1]
    assert "_num_correct" in Accuracy._state_dict_all_req_keys
