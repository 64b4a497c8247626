"""`BundleTrainTask` behind the conf flag, with the project's own bundle."""

import json
import os
import shutil

import pytest
import torch
from monai.bundle import ConfigParser
from monailabel.client import MONAILabelClient
from monailabel.datastore.local import LocalDatastore
from monailabel.tasks.train.bundle import BundleTrainTask

from monai_ddp_ext.bundle.training import BundleTraining
from monai_ddp_ext.demo.server import Server
from monai_ddp_ext.devices import Gpu, Inventory
from monai_ddp_ext.diagnose.report import Attempt, Report
from monai_ddp_ext.errors import TrainingFailed, UsageError
from monai_ddp_ext.label import harden
from monai_ddp_ext.label import request as reading
from monai_ddp_ext.label.apps import find_app
from monai_ddp_ext.label.scaffold import write_wrapper
from monai_ddp_ext.publishing.restore import restore
from monai_ddp_ext.publishing.store import ModelStore
from tests.bundle.tissue import copy_bundle
from tests.label.hosting import swap_segments
from tests.waiting import wait_until


@pytest.fixture
def bundle(tmp_path):
    return copy_bundle(tmp_path / "tissue é")


def train(bundle, conf, task=BundleTrainTask, **request):
    task = harden({"tissue": task(str(bundle), conf)}, conf)["tissue"]
    datastore = LocalDatastore(str(bundle / "studies"), extensions=["*.nii.gz"], auto_reload=False)
    return task({"model": "tissue", "max_epochs": 2, **request}, datastore)


@pytest.fixture
def launches(monkeypatch):
    """What would have been launched, on a machine whose server may use GPUs 4 to 7."""

    finished = Report((Attempt(0, 0, None, ()),))
    planned = []
    gpus = tuple(Gpu(index, str(index + 4)) for index in range(4))
    monkeypatch.setattr(reading, "inventory", lambda: Inventory(gpus, mask="4,5,6,7"))
    monkeypatch.setattr(
        BundleTraining, "run", lambda self, placement, *_: planned.append((self, placement)) or finished
    )
    return planned


@pytest.mark.end_to_end
@pytest.mark.slow
def test_a_failure_is_reported_and_the_next_request_continues(bundle, capfd):
    (bundle / "configs" / "multi_gpu_train.json").unlink()
    stock = train(bundle, {"ddp_ext": "false"}, force_multi_gpu=True)
    assert stock is None and not (bundle / "models").exists()  # It returns, untrained.

    (bundle / "raise").touch()
    with pytest.raises(TrainingFailed, match=r"(?s)worker 1.*the scanner is on fire"):
        train(bundle, {"ddp_ext.workers": "2"})
    assert (bundle / "models" / "model.pt").exists()
    assert train(bundle, {"ddp_ext.workers": "1"}) == {}
    assert "Resuming after epoch 1 of 2" in "".join(capfd.readouterr())


def test_a_case_stays_on_its_side_unless_the_app_or_the_conf_splits(bundle, launches):
    class Own(BundleTrainTask):
        def _partition_datalist(self, datalist, request, shuffle=False):
            return super()._partition_datalist(datalist, request, shuffle)

    train(bundle, {}, val_split=0.25)
    for conf, task in [({}, BundleTrainTask), ({"ddp_ext.validation": "app"}, BundleTrainTask), ({}, Own)]:
        train(bundle, conf, task, val_split=0.5)
    assert [len(training.config["validate"]["dataset"]["data"]) for training, _ in launches] == [2, 2, 4, 4]


@pytest.mark.extended
def test_a_worse_round_replaces_the_served_model_only_in_stock(bundle):
    served, two = bundle / "models" / "model.pt", {"ddp_ext.workers": "2"}
    assert train(bundle, two, max_epochs=30) == {}
    good = served.read_bytes()
    assert "To serve it anyway" in train(bundle, two, max_epochs=1, pretrained=False)["held_back"]
    assert served.read_bytes() == good
    assert train(bundle, two, max_epochs=1, val_split=0) == {}
    assert served.read_bytes() != good
    first, held, unchecked = ModelStore(served).read().versions
    assert held.baseline["score"] == pytest.approx(first.score) and len(held.case_scores) == 2
    assert (held.started_from, unchecked.started_from["version"]) == (None, 1)
    restore(ModelStore(served))
    assert served.read_bytes() == good

    for label in (bundle / "studies" / "labels" / "final").iterdir():
        swap_segments(label)
    train(bundle, {"ddp_ext": "false"}, max_epochs=1, device="cpu")
    assert served.read_bytes() != good


def test_the_gpus_that_were_asked_for(bundle, launches):
    train(bundle, {}, gpus="2, 3")
    train(bundle, {}, gpus="3", multi_gpu="false")
    (two, on_two), (one, on_one) = launches
    assert on_two.environment(0)["CUDA_VISIBLE_DEVICES"] == "6,7" and len(two.arguments.files) == 2
    assert on_one.environment(0)["CUDA_VISIBLE_DEVICES"] == "7" and len(one.arguments.files) == 1


def test_a_request_as_slicer_sends_it(bundle, launches):
    with pytest.raises(TypeError):
        train(bundle, {"ddp_ext": "false"}, pretrained=False)
    for pretrained in (True, False):
        train(
            bundle, {}, pretrained=pretrained, run_id="", tracking=["None", "mlflow"], model_filename=[], max_epochs="7"
        )
    firsts = [training.config["train"]["handlers"][0]["_target_"] for training, _ in launches]
    assert firsts == ["CheckpointLoader", "scripts.Faults"]
    assert launches[0][0].config["train"]["trainer"]["max_epochs"] == 7
    assert launches[0][0].arguments.workflow.keys() == {"run_id", "meta_file"}


def test_a_task_that_launches_twice(bundle, launches):
    class Staged(BundleTrainTask):
        def __call__(self, request, datastore):
            return super().__call__({**request, "force_multi_gpu": True}, datastore)

        def run_single_gpu(self, request, overrides):
            for rate in (0.1, 0.01):
                super().run_single_gpu(request, {**overrides, "learning_rate": rate})

    train(bundle, {}, Staged)
    assert [(training.config["learning_rate"], on.workers) for training, on in launches] == [(0.1, 4), (0.01, 4)]


@pytest.mark.parametrize(
    ("labels", "request_", "message"),
    [
        (0, {}, "no labelled case"),
        (1, {}, "one labelled case"),
        (8, {"run_id": "trian"}, "no key 'trian'"),
        (8, {"gpus": "9"}, "9"),
    ],
)
def test_a_training_that_cannot_start_is_an_error(bundle, launches, labels, request_, message):
    for label in sorted((bundle / "studies" / "labels" / "final").iterdir())[labels:]:
        label.unlink()
    with pytest.raises(UsageError, match=message):
        train(bundle, {}, **request_)
    assert not launches


def serve(folder, app, env=os.environ, **conf):
    write_wrapper(folder / "wrapper")
    conf |= {"ddp_ext.app": str(app), "ddp_ext.workers": "2", "sam2": "false", "zoo_source": "ngc"}
    env = {**env, "HOME": str(folder), "MONAI_LABEL_DATASTORE_AUTO_RELOAD": "false"}
    return Server(folder / "wrapper", folder / "studies", conf, folder / "server.log", env)


def trained(server, model, meanwhile=lambda: None, **request):
    client = MONAILabelClient(server.url)
    client.train_start(model, {"max_epochs": 1, "val_split": 0.3, **request})
    wait_until(lambda: meanwhile() or client.train_status()["status"] in ("DONE", "ERROR"), seconds=850)
    status = client.train_status()
    return status["status"], "\n".join(status["details"])


@pytest.mark.extended
def test_the_monaibundle_app(tmp_path, stack_env):
    app = shutil.copytree(find_app("monaibundle"), tmp_path / "app", ignore=shutil.ignore_patterns("model"))
    bundle = copy_bundle(app / "model" / "tissue")
    (bundle / "studies").rename(tmp_path / "studies")
    (bundle / "models").mkdir()
    network = ConfigParser(json.loads((bundle / "configs" / "inference.json").read_text())).get_parsed_content(
        "network_def"
    )
    torch.save(network.state_dict(), bundle / "models" / "model.pt")
    before = (bundle / "models" / "model.pt").read_bytes()
    with serve(tmp_path, app, stack_env, models="tissue") as server:

        def stats():
            return MONAILabelClient(server.url).info()["train_stats"]["tissue"]

        (bundle / "raise").touch()
        seen = []
        status, details = trained(server, "tissue", lambda: seen.append(stats()), max_epochs=2, tracking="mlflow")
        assert status == "ERROR" and "the scanner is on fire" in details, details
        assert (seen[0]["status"], seen[0]["epoch"]) == ("running", 0)
        assert all(each["total_epochs"] == 2 and "total_time" not in each for each in seen)
        assert (stats()["status"], stats()["cause"], stats()["epoch"]) == ("failed", "exception", 1)
        assert "the scanner is on fire" in stats()["error"]

        status, details = trained(server, "tissue", max_epochs=2, tracking="mlflow")
        assert status == "DONE" and "Resuming after epoch 1" in server.output(), details
        assert (stats()["status"], stats()["epoch"]) == ("finished", 2) and stats()["total_time"]
        assert stats()["best_metric"] > 0 and "error" not in stats()
        server.infer("tissue", "icbm_00", tmp_path / "label.nii.gz")
    assert (bundle / "models" / "model.pt").read_bytes() != before
