"""The `BundleTrainTask` subclasses of the pathology and endoscopy apps, on shrunk copies of the zoo's bundles."""

import json
import shutil

import pytest
import torch
from monai.bundle import ConfigParser
from monailabel.client import MONAILabelClient

from benchmarks.bundle_zoo_recipes import RECIPES, shrunk
from monai_ddp_ext.demo.history import read_runs
from monai_ddp_ext.label.apps import find_app
from tests.bundle.conftest import zoo  # noqa: F401 (a fixture)
from tests.label.hosting import write_frames
from tests.label.test_bundle_task import serve

pytestmark = pytest.mark.extended

APPS = {
    "endoscopy": {"inbody": "endoscopic_inbody_classification", "tooltracking": "endoscopic_tool_segmentation"},
    "pathology": {
        "classification_nuclei": "pathology_nuclei_classification",
        "nuclick": "pathology_nuclick_annotation",
        "hovernet_nuclei": "pathology_nuclei_segmentation_classification",
    },
}


def install(source, bundle):
    """Where the app would download it. A request cannot carry overrides, so they go into the copy."""
    shutil.copytree(source, bundle)
    recipe = next(recipe for recipe in RECIPES if recipe.bundle == source.name)
    parser = ConfigParser(ConfigParser.load_config_file(bundle / "configs" / "train.json"))
    parser.update(shrunk(parser.get(), recipe.size) | recipe.overrides)
    (bundle / "configs" / "train.json").write_text(json.dumps(parser.get()))
    if source.name.startswith("pathology"):  # That app does not start without weights.
        (bundle / "models").mkdir(exist_ok=True)
        torch.save({}, bundle / "models" / "model.pt")


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", APPS)
def test_every_bundle_trainer_of_the_app(tmp_path, zoo, name):  # noqa: F811
    if name == "pathology":
        pytest.importorskip("openslide")
    app = shutil.copytree(find_app(name), tmp_path / name, ignore=shutil.ignore_patterns("model"))
    for bundle in APPS[name].values():
        install(zoo / bundle, app / "model" / bundle)
    for source in app.glob("lib/hovernet.py"):  # It is written for NumPy 1, which MONAI Label pins.
        source.write_text(source.read_text().replace("np.lib.pad", "np.pad"))
    write_frames(tmp_path, 164, (70, 90))

    with serve(tmp_path, app, models=",".join(APPS[name])) as server:
        for label in (tmp_path / "labels").iterdir():
            MONAILabelClient(server.url).save_label(label.stem, str(label))
        for model, bundle in APPS[name].items():
            launches = server.output().count("Training on 2 worker(s)")
            request = {"max_epochs": 1, "val_split": 0.3, "dataset_source": "none", "dataset_limit": 3}
            request["pretrained"] = False
            reply = server.call("POST", f"/train/{model}", params={"run_sync": "true"}, json=request)
            assert reply.ok, reply.text + server.output()[-4000:]
            stages = 2 if model == "hovernet_nuclei" else 1
            assert server.output().count("Training on 2 worker(s)") == launches + stages
            assert torch.load(app / "model" / bundle / "models" / "model.pt")
            runs = read_runs(f"sqlite:///{app}/model/{bundle}/eval/mlruns.db")
            assert [(run.status, "train_loss" in run.curves) for run in runs] == [("FINISHED", True)] * stages
