"""`harden`, and the parts of the integration that need no server."""

import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from monailabel.config import settings
from monailabel.tasks.train.basic_train import BasicTrainTask

from monai_ddp_ext.checkpoint.files import set_aside_if_torn
from monai_ddp_ext.devices import Gpu, Inventory
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.label import ResilientTrainTask, harden, host, publishing
from monai_ddp_ext.label import request as reading
from monai_ddp_ext.label.apps import find_app, working_folder
from monai_ddp_ext.label.scaffold import is_wrapper, write_wrapper
from monai_ddp_ext.options import Options
from monai_ddp_ext.training.fingerprint import changes
from tests.label.hosting import OBEYING_PERMISSIONS
from tests.label.tiny_app.main import Net, Train


class Plain(Train):
    def __init__(self, folder):
        super().__init__(str(folder), Net(), "")
        del self.make_loss


class Direct(Plain, ResilientTrainTask):
    pass


def test_harden_keeps_a_tasks_class_state_and_replies(tmp_path):
    stock, foreign = Plain(tmp_path), object()
    trainers = harden({"a": stock, "b": stock, "c": foreign}, {"ddp_ext.b": "false", "ddp_ext.a.workers": "3"})
    assert isinstance(trainers["a"], Plain)
    assert isinstance(trainers["a"], ResilientTrainTask)
    assert trainers["a"].info() == stock.info()
    assert (trainers["b"], trainers["c"]) == (stock, foreign)
    assert type(stock) is Plain

    again = pickle.loads(pickle.dumps(trainers["a"]))
    assert type(again) is type(trainers["a"]) is type(harden(trainers, {})["a"])
    assert again._ddp_options.workers == 3
    assert harden({"a": stock}, {"ddp_ext": "false"}) == {"a": stock}


def test_a_subclass_reads_the_servers_conf(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "MONAI_LABEL_APP_CONF", {"ddp_ext.workers": "2", "ddp_ext.b.workers": "3"})
    task = Direct(tmp_path)
    assert isinstance(task, BasicTrainTask)
    assert [task._options({"model": model}).workers for model in "ab"] == [2, 3]
    monkeypatch.setattr(settings, "MONAI_LABEL_APP_CONF", {"ddp_ext.wokers": "2"})
    with pytest.raises(UsageError, match="Did you mean"):
        Direct(tmp_path)


@pytest.fixture
def eight_gpus(monkeypatch):
    def inventory():
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        entries = mask.split(",") if mask else map(str, range(8))
        return Inventory(tuple(Gpu(index, entry) for index, entry in enumerate(entries)), mask)

    monkeypatch.setattr(reading, "inventory", inventory)
    host.reclaim_gpu_mask.cache_clear()
    yield
    host.reclaim_gpu_mask.cache_clear()


@pytest.mark.usefixtures("eight_gpus")
@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize(
    ("outer", "asked", "entries"),
    [
        ("4,5,6,7", {"gpus": "2,3"}, ["6", "7"]),
        ("4,5,6,7", {"gpus": " 3, 2"}, ["7", "6"]),
        ("4,5,6,7", {"gpus": "2,3", "multi_gpu": "False"}, ["6"]),
        ("GPU-a,GPU-b", {}, ["GPU-a", "GPU-b"]),
        ("4,5", {"gpus": "all", "multi_gpu": False, "device": "cuda:1"}, ["5"]),
        ("4,5", {"device": "cpu"}, []),
        (None, {"gpus": "2,3"}, ["2", "3"]),
    ],
)
def test_gpus_count_inside_the_servers_mask(monkeypatch, mode, outer, asked, entries):
    monkeypatch.setattr(reading, "name_to_device", str)  # MONAI Label's asks CUDA for the names of the GPUs.
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update({"CUDA_VISIBLE_DEVICES": outer} if outer else {})
    harden({}, {})
    if mode == "async":  # What the server does for its training process, as tests/upstream shows.
        if asked.get("gpus", "all") != "all":
            os.environ["CUDA_VISIBLE_DEVICES"] = asked["gpus"]
        asked = {**asked, "gpus": "all"}
        main = SimpleNamespace(__spec__=SimpleNamespace(name="monailabel.interfaces.utils.app"))
        monkeypatch.setitem(sys.modules, "__main__", main)
        harden({}, {})
    assert [gpu.entry for gpu in reading.place(asked, Options()).gpus] == entries


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"gpus": "1", "run_id": "2", "device": "cuda:1", "tracking_uri": "http://elsewhere"}, []),
        ({"lr": 2}, ["its settings changed (lr from 1 to 2)"]),
        ({"early_stop_patience": 2}, ["its settings changed (its keys)"]),
        ({"weights": "other"}, ["its pretrained model changed (files of weights)"]),
    ],
    ids=str,
)
def test_what_makes_a_request_another_training(tmp_path, change, said):
    def fingerprint(folder, weights="same", **request):
        folder.mkdir()
        task = Direct(folder)
        task._load_path = str(folder / "pretrained.pt")
        (folder / "pretrained.pt").write_text(weights)
        return task._fingerprint({"run_id": "1", "lr": 1, "device": "cpu", **request})

    assert changes(fingerprint(tmp_path / "here"), fingerprint(tmp_path / "moved", **change)) == said


def test_a_case_stays_on_its_side_unless_the_app_the_request_or_the_conf_splits(tmp_path):
    class Own(Plain):
        def partition_datalist(self, context, shuffle=False):
            return super().partition_datalist(context, shuffle)

    def validated(names, task=Plain, conf=None, **request):
        task = harden({"a": task(tmp_path)}, conf)["a"]
        request |= {"run_id": "1", "name": names, "val_split": 0.25}
        _, val = task._split(request, [{"image": name} for name in names], tmp_path / names)
        return "".join(case["image"] for case in val)

    assert [validated("abcd"), validated("dcba")] == ["d", "d"]
    assert validated("dcba", Own) == validated("dcba", conf={"ddp_ext.validation": "App"}) == "a"
    assert validated("dcba", val_ds=[{"image": "b"}]) == "b"


def test_what_is_served_until_a_model_is_published(tmp_path, monkeypatch):
    served, pretrained, initial = (tmp_path / name for name in ("served.pt", "pretrained.pt", "initial.pt"))
    pretrained.touch()
    initial.touch()
    assert publishing.served_until_published(served, str(initial)) == initial
    task = SimpleNamespace(path=[str(pretrained), str(served)])
    monkeypatch.setitem(publishing.apps, "app", SimpleNamespace(_infers={"a": task}))
    assert publishing.served_until_published(served, str(initial)) == pretrained
    task.path = [str(served)]
    assert publishing.served_until_published(served, str(initial)) is None


def test_only_a_torn_model_is_set_aside(tmp_path):
    whole, legacy, torn = (tmp_path / name for name in ("whole.pt", "legacy.pt", "torn.pt"))
    torch.save({}, whole)
    torch.save({}, legacy, _use_new_zipfile_serialization=False)
    torn.write_bytes(whole.read_bytes()[:100])
    for model in (whole, legacy, torn):
        set_aside_if_torn(model)
    assert [model.exists() for model in (whole, legacy, torn)] == [True, True, False]
    assert [path.stat().st_size for path in tmp_path.glob("torn.pt.damaged*")] == [100]


def test_finding_an_app(tmp_path):
    assert find_app("Radiology").name == "radiology"
    with pytest.raises(UsageError, match=r"does not exist\. Did you mean 'radiology'"):
        find_app("radiolgy")
    with pytest.raises(UsageError, match=r"has no main\.py"):
        find_app(str(tmp_path))


def test_a_read_only_app_keeps_its_models_in_the_wrapper(tmp_path):
    app = tmp_path / "app"
    (app / "model").mkdir(parents=True)
    (app / "model" / "pretrained.pt").write_text("weights")
    (app / "labels.json").write_text("{}")
    assert working_folder(app, tmp_path / "wrapper") == app
    (app / "model").chmod(0o555)
    code = (
        "import sys, pathlib; from monai_ddp_ext.label.apps import working_folder;"
        "folder = working_folder(*map(pathlib.Path, sys.argv[1:])); (folder / 'model' / 'new.pt').touch()"
    )
    subprocess.run([*OBEYING_PERMISSIONS, sys.executable, "-c", code, app, tmp_path / "wrapper"], check=True)
    stand_in = tmp_path / "wrapper" / "model" / "app"
    assert sorted(path.name for path in (stand_in / "model").iterdir()) == ["new.pt", "pretrained.pt"]
    assert (stand_in / "labels.json").read_text() == "{}"


def test_label_init_writes_the_wrapper_and_overwrites_no_app(tmp_path):
    for _ in range(2):
        subprocess.run(["monai-ddp", "label", "init", tmp_path / "my app"], check=True, capture_output=True)
    assert is_wrapper(tmp_path / "my app")
    (tmp_path / "main.py").write_text("mine")
    with pytest.raises(UsageError, match="already holds an app"):
        write_wrapper(tmp_path)
    assert (tmp_path / "main.py").read_text() == "mine"
