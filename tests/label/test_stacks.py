"""What must hold on the newest stack and on the older one."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from monai.metrics import DiceMetric
from monai.networks.utils import one_hot
from monai.transforms import Compose

from monai_ddp_ext.demo.cases import cut_cases, read
from monai_ddp_ext.demo.history import write_damaged_store
from monai_ddp_ext.demo.server import Server
from monai_ddp_ext.errors import DDPExtError
from monai_ddp_ext.label.apps import find_app
from monai_ddp_ext.label.scaffold import write_wrapper
from tests.conftest import OLDER, needs_radiology, older_is_extended
from tests.label.hosting import OBEYING_PERMISSIONS, TinyServer
from tests.label.tiny_app.main import KEYS, Net, load
from tests.waiting import wait_until

MODELS = {1: "one", 2: "two", 3: "three"}
IN_CI = [("older", 2, 5)]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    if not OLDER.is_dir():
        pytest.skip("the older stack is not installed; `make test` installs it")
    conf = {"ddp_ext.v1.2": "False", "ddp_ext": "True"}
    older_env = {**os.environ, "PYTHONPATH": str(OLDER)}
    with (
        TinyServer(tmp_path_factory.mktemp("newest"), conf) as newest,
        TinyServer(tmp_path_factory.mktemp("older"), conf, older_env) as older,
    ):
        yield {"newest": newest, "older": older}


def dice_in_one_process(cases):
    metric, network = DiceMetric(include_background=False), Net().eval()
    for case in map(Compose(load(KEYS)), cases):
        with torch.no_grad():
            metric(one_hot(network(case["image"][None]).argmax(1, keepdim=True), 3), one_hot(case["label"][None], 3))
    return metric.aggregate().item()


@pytest.mark.parametrize(
    ("stack", "workers", "count"),
    [
        pytest.param(*case, marks=() if case in IN_CI else pytest.mark.extended)
        for case in ((stack, w, n) for stack in ("newest", "older") for w in (1, 2, 3) for n in (1, 3, 5))
    ],
)
def test_the_same_weights_give_the_same_dice(servers, stack, workers, count):
    server = servers[stack]
    labels = sorted(server.studies.glob("labels/final/*"))[:count]
    cases = [{"image": str(server.studies / label.name), "label": str(label)} for label in labels]
    stats = server.trained(
        MODELS[workers], name=f"of_{count}", val_ds=cases, frozen=True, max_epochs=1, tracking="None"
    )
    log = server.folder(MODELS[workers], f"of_{count}") / "logs" / f"worker_{workers - 1}.log"
    assert f"{workers - 1} - Records for Validation: {count // workers}" in log.read_text()
    assert stats["best_metric"] > 0
    assert stats["best_metric"] == pytest.approx(dice_in_one_process(cases), abs=1e-6)


@pytest.mark.extended
def test_two_servers_on_one_machine_train_at_the_same_time(servers):
    with ThreadPoolExecutor() as pool:
        trainings = [pool.submit(each.trained, "two", name="both", seconds_a_step=2) for each in servers.values()]
        wait_until(lambda: all(len(each.workers()) == 2 for each in servers.values()), seconds=400)
    assert [training.result()["epoch"] for training in trainings] == [2, 2]
    assert [run.status for each in servers.values() for run in each.runs("two", "both")] == ["FINISHED"] * 2


@pytest.mark.extended
def test_an_app_in_a_read_only_folder_trains_and_serves(tmp_path):
    server = TinyServer(tmp_path)
    for path in (server.app, *server.app.rglob("*")):
        path.chmod(0o555)
    server._command[:0] = OBEYING_PERMISSIONS
    with server:
        assert server.train("two", {})["status"] == "DONE", server.output()[-6000:]
        server.infer("two", "icbm_00", tmp_path / "label.nii.gz")
    assert (tmp_path / "wrapper" / "model" / server.app.name / "model" / "two.pt").exists()
    assert not (server.app / "model").exists()


@pytest.mark.parametrize(
    ("stack", "error"), [("older", "Metric 'train_mean_dice' is malformed"), ("newest", "filesystem")]
)
def test_a_bare_timestamp_stops_the_stock_trainer(servers, stack, error):
    server = servers[stack]
    write_damaged_store(server.folder("v1.2") / "mlruns", "v1.2")
    assert server.train_sync("v1.2").status_code == 500
    wait_until(lambda: error in server.output(), 30)  # The server logs it after it has replied.


@pytest.mark.parametrize("stack", ["older", pytest.param("newest", marks=pytest.mark.extended)])
def test_a_bare_timestamp_does_not_stop_ours(servers, stack):
    server = servers[stack]
    write_damaged_store(server.folder("two") / "mlruns", "two")
    server.trained("two")
    old, new = server.runs("two")
    assert (len(old.curves["train_mean_dice"]), new.status) == (5, "FINISHED")


@pytest.mark.parametrize("stack", ["newest", pytest.param("older", marks=pytest.mark.extended)])
def test_a_gpu_that_does_not_exist_is_the_last_line_of_the_status(servers, stack):
    status = servers[stack].train("two", {"gpus": "96,97"})
    assert status["status"] == "ERROR"
    assert status["details"][-1].startswith("GPU 96 does not exist")


@pytest.mark.parametrize(
    ("conf", "message"),
    [
        ({"ddp_ext.wokers": "2"}, "Did you mean 'ddp_ext.workers'?"),
        pytest.param({"ddp_ext.mode": "find_unusd"}, "Did you mean 'find_unused'?", marks=pytest.mark.extended),
        pytest.param({"ddp_ext.app": "no such app"}, "no such app' does not exist", marks=pytest.mark.extended),
    ],
)
@older_is_extended
def test_the_server_refuses_to_start_with_one_message(tmp_path, stack_env, conf, message):
    server = TinyServer(tmp_path, conf, stack_env)
    with pytest.raises(DDPExtError, match="did not start"), server:
        pass
    assert server.output().count(message) == 1
    assert "Traceback" not in server.output()


@older_is_extended
@pytest.mark.parametrize("size", [32, pytest.param(128, marks=pytest.mark.extended)], ids=["shrunk", "unmodified"])
@pytest.mark.end_to_end
@needs_radiology
@pytest.mark.slow
@pytest.mark.image_only
def test_the_radiology_app_trains_on_two_workers_and_serves(tmp_path, stack_env, size):
    """At its own input size, DeepEdit needs minutes a step on a CPU."""
    app = shutil.copytree(find_app("radiology"), tmp_path / "radiology", ignore=shutil.ignore_patterns("model"))
    config = app / "lib" / "configs" / "deepedit.py"
    config.write_text(config.read_text().replace("(128, 128, 128)", str((size, size, max(size, 64)))))
    write_wrapper(tmp_path / "wrapper")
    cut_cases(tmp_path / "studies", count=3, block=(32, 32, 32))
    conf = {"ddp_ext.app": str(app), "ddp_ext.workers": "2", "models": "segmentation_spleen,deepedit"}
    conf |= {"use_pretrained_model": "false", "sam2": "false", "scribbles": "false"}
    with Server(tmp_path / "wrapper", tmp_path / "studies", conf, tmp_path / "server.log", stack_env) as server:
        for model, file in {"segmentation_spleen": "segmentation_spleen.pt", "deepedit": "deepedit_dynunet.pt"}.items():
            status = server.train(model, {"max_epochs": 1, "val_split": 0.33, "dataset": "SmartCacheDataset"})
            assert status["status"] == "DONE", server.output()[-6000:]
            assert (app / "model" / file).exists()
            server.infer(model, "icbm_00", tmp_path / "label.nii.gz")
            assert read(tmp_path / "label.nii.gz").shape == (32, 32, 32)
        assert server.output().count("Training on 2 worker(s)") == 2
