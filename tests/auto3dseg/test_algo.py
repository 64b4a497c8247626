"""Finding templates, settings, saving and loading, and deciding what a training continues. No worker is started."""

import copy
import gzip
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from monai.apps.auto3dseg import export_bundle_algo_history
from monai.transforms import NormalizeIntensity

from monai_ddp_ext import auto3dseg
from monai_ddp_ext.auto3dseg import algos
from monai_ddp_ext.auto3dseg.command import Command
from monai_ddp_ext.errors import TrainingFailed, UsageError
from monai_ddp_ext.training import run
from monai_ddp_ext.training.record import TrainingRecord
from tests.auto3dseg.helping import TEMPLATES, generate, saved_algos


class Launched(Exception):
    pass


@pytest.fixture
def job_of(monkeypatch):
    """The job that a training would start. The parent dies there, as if it had been killed."""

    def supervise(job, *_):
        raise Launched(job)

    def launch(algo, params=None, device_setting=None):
        with pytest.raises(Launched) as launched:
            algo.train({"ddp_ext.store": "off", **(params or {})}, device_setting)
        return launched.value.args[0]

    monkeypatch.setattr(run, "supervise", supervise)
    return launch


@pytest.fixture
def checkout(tmp_path):
    for name in ("segresnet", "dints"):
        shutil.copytree(TEMPLATES / "tissue", tmp_path / "checkout" / "auto3dseg" / "algorithm_templates" / name)
    return tmp_path / "checkout"


def test_entries_are_plain_values_and_name_each_template(checkout):
    folder = checkout / "auto3dseg" / "algorithm_templates"
    expected = {
        "dints": {"_target_": "monai_ddp_ext.auto3dseg.DintsAlgo", "template_path": str(folder)},
        "segresnet": {"_target_": "monai_ddp_ext.auto3dseg.SegresnetAlgo", "template_path": str(folder)},
    }
    assert algos(folder) == algos(checkout) == algos(" checkout/auto3dseg/ ") == expected
    assert (
        algos(folder / "dints") == algos(folder, " DiNTS") == algos(folder, ["dints"]) == {"dints": expected["dints"]}
    )
    entry = algos(folder, "dints", Workers=" 2", gpus=(2, 3), mode="Find-Unused", hang_timeout=False)["dints"]
    given = {"workers": 2, "gpus": "(2, 3)", "mode": "find_unused", "hang_timeout": "off"}
    assert yaml.safe_load(yaml.safe_dump(entry)) == expected["dints"] | given


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"templates_dir": "nowhere"}, "no such folder"),
        ({"templates_dir": TEMPLATES / "tissue" / "configs"}, "no folder in it has scripts"),
        ({"names": "tisue"}, "Did you mean 'tissue'"),
        ({"gpu": 1}, "Did you mean 'gpus'"),
        ({"workers": 0}, "workers cannot be '0'"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, message):
    with pytest.raises(UsageError, match=message):
        algos(**{"templates_dir": TEMPLATES, **arguments})


def test_a_target_is_also_of_its_own_templates_class(checkout, analysis, tmp_path):
    other = shutil.copytree(TEMPLATES / "tissue", tmp_path / "other" / "segresnet")
    with (other / "scripts" / "algo.py").open("a") as code:
        code.write("\n\nclass SegresnetAlgo(TissueAlgo):\n    marked = True\n")
    first = auto3dseg.SegresnetAlgo(checkout / "auto3dseg" / "algorithm_templates")
    second = auto3dseg.SegresnetAlgo(template_path=other.parent)
    assert isinstance(second, auto3dseg.SegresnetAlgo) and second.marked and not hasattr(first, "marked")
    assert not hasattr(auto3dseg, "Algo") and not hasattr(auto3dseg, "Segresnet")

    entry = {"_target_": "monai_ddp_ext.auto3dseg.DintsAlgo", "template_path": str(other.parent)}
    assert generate(tmp_path / "work", {"segresnet": entry}, analysis).marked
    with pytest.raises(UsageError, match="no template 'dints' in template_path"):
        generate(tmp_path / "work", {"dints": entry}, analysis)


def test_settings_survive_saving_even_without_the_templates(checkout, analysis, tmp_path, job_of):
    algo = generate(tmp_path / "work", algos(checkout, "dints", workers=3, max_restarts=5, hang_timeout=9), analysis)
    shutil.rmtree(checkout)
    loaded = saved_algos(tmp_path / "work")[0]["algo_instance"]
    for each in (algo, loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(algo))):
        job = job_of(each)
        assert (job.placement.workers, job.max_restarts, job.hang_timeout) == (3, 5, 9)
        assert "TissueAlgo" in [base.__name__ for base in type(each).__mro__]


def test_training_params_change_a_setting_for_one_training(analysis, tmp_path, job_of):
    algo = generate(tmp_path, algos(TEMPLATES, workers=3), analysis)
    job = job_of(algo, {"DDP_ext.Workers": "2", "roi_size": [8, 8], "name": "it's mine", "loss": {"batch": True}})
    config = Command.parse(job.argv).config()
    assert job.placement.workers == 2 and not any("ddp_ext" in word.lower() for word in job.argv[2:] if "/" not in word)
    assert [config[key] for key in ("roi_size", "name", "loss")] == [[8, 8], "it's mine", {"batch": True}]
    assert job_of(saved_algos(tmp_path)[0]["algo_instance"]).placement.workers == 3
    with pytest.raises(UsageError, match=r"Did you mean 'ddp_ext\.workers'"):
        algo.train({"ddp_ext.worker": 2})


def test_an_edit_of_the_input_config_reaches_algos_that_are_already_generated(analysis, tmp_path, job_of):
    source, file = json.loads(Path(analysis["data_src_cfg_name"]).read_text()), tmp_path / "input.yaml"
    file.write_text(yaml.safe_dump({**source, "algos": algos(TEMPLATES, workers=3)}))
    algo = generate(tmp_path, algos(TEMPLATES, workers=3), {**analysis, "data_src_cfg_name": str(file)})
    file.write_text(yaml.safe_dump({**source, "algos": algos(TEMPLATES, workers=2)}))
    assert job_of(algo).placement.workers == 2


@pytest.mark.parametrize("setting", [{"n_devices": 2}, {"CUDA_VISIBLE_DEVICES": " 0, 1"}])
def test_devices_without_gpus_are_cpu_workers_and_can_be_saved(setting, analysis, tmp_path, job_of):
    algo = generate(tmp_path, algos(TEMPLATES), analysis)
    assert job_of(algo).placement.workers == 1
    assert job_of(algo, device_setting=setting).placement.workers == 2
    assert job_of(saved_algos(tmp_path)[0]["algo_instance"]).placement.workers == 2


def test_an_algo_that_stock_generated_is_taken_over_by_its_target(analysis, tmp_path, job_of, monkeypatch):
    monkeypatch.syspath_prepend(TEMPLATES)
    entry = {"_target_": "tissue.scripts.algo.TissueAlgo", "template_path": str(TEMPLATES)}
    generate(tmp_path, {"tissue": entry}, analysis)
    saved = tmp_path / "tissue_0" / "algo_object.json"
    saved.write_text(saved.read_text().replace("tissue.scripts.algo", "monai_ddp_ext.auto3dseg"))
    assert job_of(saved_algos(tmp_path)[0]["algo_instance"]).placement.workers == 1


@pytest.mark.parametrize("change", [None, "params", "config", "label", "resume", "finished"])
def test_only_the_same_unfinished_training_is_continued(change, analysis, tmp_path, job_of):
    algo, params = generate(tmp_path, algos(TEMPLATES), analysis), {"num_epochs": 3}
    state_dir = job_of(algo, params).state_dir
    record = TrainingRecord.read(state_dir)
    record.saved, record.status = ["model.pt"], "completed" if change == "finished" else "running"
    record.write(state_dir)
    params |= {"params": {"num_epochs": 4}, "resume": {"ddp_ext.resume": "never"}}.get(change, {"ddp_ext.workers": 2})
    if change == "config":
        config = tmp_path / "tissue_0" / "configs" / "hyper_parameters.yaml"
        config.write_text(config.read_text().replace("init_filters: 8", "init_filters: 16"))
    label = next(Path(analysis["data_stats_filename"]).parent.glob("cases/labels/final/*00.nii.gz"))
    original = label.read_bytes()
    label.write_bytes(gzip.compress(gzip.decompress(original) + b"edited" * (change == "label")))
    try:
        job_of(algo, params)
    finally:
        label.write_bytes(original)
    assert TrainingRecord.read(state_dir).saved == ([] if change else ["model.pt"])


@pytest.mark.parametrize("text", [None, "", "[]"])
def test_an_algo_whose_parent_was_killed_is_not_trained(text, analysis, tmp_path, job_of):
    algo = generate(tmp_path, algos(TEMPLATES), analysis)
    record = job_of(algo).state_dir / "training.json"
    if text is not None:
        record.write_text(text)
    (tmp_path / "tissue_0" / "model").mkdir()
    (tmp_path / "tissue_0" / "model" / "progress.yaml").write_text("- best_avg_dice_score: 0.9\n")
    assert not saved_algos(tmp_path)[0]["is_trained"]
    with pytest.raises(TrainingFailed, match=r"remove .*training\.json"):
        algo.get_score()
    record.unlink()
    assert algo.get_score() == 0.9


def test_newer_formats_are_refused_by_name(analysis, tmp_path, job_of):
    algo = generate(tmp_path, algos(TEMPLATES), analysis)
    (job_of(algo).state_dir / "training.json").write_text('{"format": 3}')
    with pytest.raises(UsageError, match="has format 3"):
        algo.train()
    export_bundle_algo_history([{"algo_instance": algo}])
    saved = tmp_path / "tissue_0" / "algo_object.json"
    saved.write_text(saved.read_text().replace('"format":1', '"format":2'))
    with pytest.raises(UsageError, match="saved in format 2"):
        saved_algos(tmp_path)


def test_predictions_are_probabilities_and_the_users_transforms_still_invert(analysis, tmp_path):
    algo = generate(tmp_path, algos(TEMPLATES), analysis)
    network = Command.training(tmp_path / "tissue_0", {}).config().get_parsed_content("network")
    (tmp_path / "tissue_0" / "model").mkdir()
    torch.save({"state_dict": network.state_dict()}, tmp_path / "tissue_0" / "model" / "model.pt")
    case = {"image": str(next(Path(analysis["data_stats_filename"]).parent.glob("cases/*.nii.gz")))}
    (prediction,) = algo.predict([case])
    assert torch.allclose(prediction.as_tensor().sum(0), torch.ones(16, 16, 16), atol=1e-5)

    normalize, image = NormalizeIntensity(), torch.arange(8.0).reshape(1, 8)
    assert torch.allclose(normalize.inverse(normalize(image.clone())).as_tensor(), image, atol=1e-5)
