"""What the Label integration and ResilienceHandler use of MONAI Label, MONAI and Ignite, beyond their public API."""

import inspect
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.metrics import Accuracy, Precision
from monai.handlers import CheckpointSaver, EarlyStopHandler
from monai.metrics import Cumulative
from monailabel.datastore.local import LocalDatastore
from monailabel.tasks.train.basic_train import BasicTrainTask
from monailabel.tasks.train.handler import PublishStatsAndModel
from monailabel.utils.async_tasks import utils as background

from monai_ddp_ext.compat.ignite import metric_totals
from monai_ddp_ext.demo.cases import cut_cases
from monai_ddp_ext.events import add_first, attached
from monai_ddp_ext.label import ResilientTrainTask
from tests.conftest import needs_radiology
from tests.handlers.ranks import on_ranks
from tests.label.tiny_app.main import MODELS, Infer, Net, TinyApp, Train

OVERRIDDEN = (
    "__call__",
    "train",
    "_device",
    "_dataset",
    "_create_network_and_optimizer",
    "_create_trainer",
    "load_path",
)


@pytest.mark.parametrize("method", OVERRIDDEN)
def test_the_stock_task_has_the_methods_that_we_override(method):
    stock, ours = (inspect.signature(getattr(task, method)) for task in (BasicTrainTask, ResilientTrainTask))
    assert list(stock.parameters) == list(ours.parameters)


def test_the_stock_task_trains_through_them(tmp_path):
    calls = []

    def recording(name):
        def method(self, *args, **kwargs):
            calls.append(name)
            return getattr(Train, name)(self, *args, **kwargs)

        return method

    cut_cases(tmp_path / "studies", count=2, block=(12, 16, 16))
    task = type("Spy", (Train,), {name: recording(name) for name in OVERRIDDEN})(str(tmp_path), Net(), tmp_path)
    datastore = LocalDatastore(str(tmp_path / "studies"), extensions=["*.nii.gz"], auto_reload=False)
    task({"max_epochs": 1, "val_split": 0.5, "tracking": "None", "dataset": "Dataset", "multi_gpu": False}, datastore)
    assert set(calls) == set(OVERRIDDEN)


def test_the_stock_task_keeps_its_arguments_where_we_read_them():
    paths = {"load_path": "start.pt", "publish_path": "served.pt", "key_metric_filename": "best.pt"}
    task = Train("models", None, None, **paths, find_unused_parameters=True, tracking="mlflow", tracking_uri="uri")
    assert (task._load_path, task._publish_path, task._key_metric_filename) == tuple(paths.values())
    assert (task._model_dir, task._tracking, task._tracking_uri) == ("models", "mlflow", "uri")
    assert task._stats_path == os.path.join("models", "train_stats.json")
    assert task._labels == [] and task._find_unused_parameters and task._config["max_epochs"] == 2


def test_an_app_keeps_its_trainers(tmp_path):
    (tmp_path / "studies").mkdir()
    app = TinyApp(str(tmp_path), str(tmp_path / "studies"), {})
    assert set(app._trainers) == set(app._infers) == set(MODELS)


def test_inference_loads_the_last_path_that_exists_and_again_when_its_time_changes(tmp_path):
    paths = [tmp_path / "pretrained.pt", tmp_path / "published.pt"]
    task = Infer(list(map(str, paths)), Net(), "segmentation", {}, 3, "")
    for path in paths:
        torch.save(Net().state_dict(), path)
        assert task.get_path() == str(path)
    first = task._get_network("cpu", None)
    assert task._get_network("cpu", None) is first
    os.utime(path, (path.stat().st_mtime + 2,) * 2)
    assert task._get_network("cpu", None) is not first


@needs_radiology
@pytest.mark.slow
def test_no_radiology_task_overrides_them():
    code = (
        "import sys; from monai_ddp_ext.label.apps import find_app; sys.path.insert(0, str(find_app('radiology')))\n"
        "import lib.trainers as found\n"
        "tasks = [each for each in vars(found).values() if isinstance(each, type)]\n"
        f"print(len(tasks) > 3, [task for task in tasks if set(vars(task)) & set({OVERRIDDEN})])"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.endswith("True []\n"), done.stderr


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


@pytest.mark.parametrize("kind", [Accuracy, Precision])
def test_an_ignite_metric_says_where_its_totals_are(kind):
    """In `_state_dict_all_req_keys`, if it is new enough."""
    metric, other = kind(), kind()
    metric.update((torch.tensor([1, 1]), torch.tensor([1, 0])))
    for key in metric_totals(metric):
        setattr(other, key, getattr(metric, key))
    assert float(other.compute()) == 0.5 and metric._device == torch.device("cpu")


def test_an_engine_keeps_its_step_and_its_handlers_in_order():
    def step(engine, batch): ...

    engine = Engine(step)
    for handler in (repr, str):
        engine.add_event_handler(Events.STARTED, lambda _, handler=handler: handler)
    assert [entry[0](None) for entry in engine._event_handlers[Events.STARTED]] == [repr, str]
    assert engine._process_function is step


def test_ignite_counts_a_nodes_workers_with_a_collective_at_its_first_use():
    def first_use():
        import ignite.distributed as idist
        from ignite.distributed.comp_models.native import _NativeDistModel

        os.environ["LOCAL_RANK"] = str(torch.distributed.get_rank())
        stock, calls = _NativeDistModel._compute_nproc_per_node, []
        _NativeDistModel._compute_nproc_per_node = lambda model: calls.append(1) or stock(model)
        return idist.get_rank(), idist.get_nproc_per_node(), len(calls)

    assert on_ranks(2, first_use) == [(0, 2, 1), (1, 2, 1)]
