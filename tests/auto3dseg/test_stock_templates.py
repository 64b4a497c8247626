"""The stock templates on two CPU workers."""

from pathlib import Path

import nibabel
import pytest
import torch
import yaml

from monai_ddp_ext.auto3dseg import algos
from monai_ddp_ext.errors import TrainingFailed
from monai_ddp_ext.status.files import read_status
from tests.auto3dseg.helping import (
    adam_steps,
    analysed,
    checksums,
    pipeline_in_new_process,
    report_of,
    runs_in,
    watch,
    write_cases,
)
from tests.auto3dseg.stock_templates import MODEL_FOLDER, SMALL, checkout, stock_template

pytestmark = [pytest.mark.extended, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def analysis(tmp_path_factory):
    checkout()
    return analysed(tmp_path_factory.mktemp("analysis"), count=9, edge=32)


def test_segresnet_from_analysis_to_ensemble(tmp_path, stack_env):
    source = {**write_cases(tmp_path / "cases"), "num_fold": 1, "algos": algos(checkout(), "segresnet", workers=2)}
    # Resampling brings the final validation, which wraps a second network and inverts transforms.
    (tmp_path / "given.yaml").write_text(yaml.safe_dump({**source, "resample": True}))
    target, score = pipeline_in_new_process(tmp_path, SMALL["segresnet"], stack_env)

    assert target == "monai_ddp_ext.auto3dseg.SegresnetAlgo" and 0 < score <= 1
    assert checksums(tmp_path, rank=0) == checksums(tmp_path, rank=1)
    assert len(set(checksums(tmp_path))) == 1 + 3 * 2
    (prediction,) = tmp_path.glob("ensemble_output/*.nii.gz")
    assert nibabel.load(prediction).shape == (32, 32, 32)


@pytest.mark.parametrize("name", SMALL)
def test_a_killed_worker_is_restarted_warm(name, analysis, tmp_path):
    watch(tmp_path, fault="kill:1:5")  # in the last of three epochs, of two steps each
    algo = stock_template(name, tmp_path / "work", analysis, workers=2)
    algo.train(SMALL[name])

    folder = Path(algo.output_path)
    assert [attempt["cause"] for attempt in report_of(folder)["attempts"]] == ["killed", None]
    before, after = checksums(tmp_path, attempt=0), checksums(tmp_path, attempt=1)
    assert before[:5] == checksums(tmp_path, attempt=0, rank=1)[:5]
    assert after == checksums(tmp_path, attempt=1, rank=1)
    assert 0 <= algo.get_score() <= 1
    runs = runs_in(folder / MODEL_FOLDER[name] / "mlflow.db")
    assert runs[-1].data.tags["ddp.mode"]
    if name.startswith("segresnet"):
        assert (after[0], len(after)) == (before[4], 1 + 2)
        assert adam_steps(tmp_path, attempt=1)[0] == adam_steps(tmp_path)[4], "as before the kill"
        assert [(run.info.status, run.steps["train/loss"]) for run in runs] == [("FINISHED", [0, 1, 2])]
        config = yaml.safe_load((folder / "configs" / "hyper_parameters.yaml").read_text())
        assert "pretrained_ckpt_name" not in config and "start_epoch" not in config
    else:
        assert after[0] in ([before[4]] if name == "dints" else [before[2], before[4]])
        assert len(after) == 1 + 3 * 2
        assert [run.info.status for run in runs] == ["KILLED", "FINISHED"]
    rows = yaml.safe_load((folder / MODEL_FOLDER[name] / "progress.yaml").read_text())
    scores = [row["best_avg_dice_score"] for row in rows if not row.get("inverted_best_validation")]
    assert scores == sorted(scores)
    assert not [*folder.glob("*/*.before_restart_*"), *folder.glob("*/.*.previous")]
    status = read_status(folder / "monai_ddp" / "train")
    assert [status[key] for key in ("status", "epoch", "epochs", "step", "steps")] == ["finished", 3, 3, 2, 2]
    assert [epoch for epoch, _ in status["curves"]["score"]] == [1, 2, 3] and status["curves"]["loss"]


def test_segresnet_keeps_its_batch_size_through_a_restart(analysis, tmp_path):
    watch(tmp_path, fault="kill:0:5")
    algo = stock_template("segresnet", tmp_path / "work", analysis)
    config_file = Path(algo.output_path, "configs", "hyper_parameters.yaml")
    edits = {"batch_size": 2, "auto_scale_batch": False, "crop_mode": "ratio", "roi_size": [32, 32, 32]}
    config_file.write_text(yaml.safe_dump(yaml.safe_load(config_file.read_text()) | edits))
    algo.train(SMALL["segresnet"] | {"num_epochs": 4})  # which it makes two epochs of two crops an image

    final = torch.load(Path(algo.output_path, "model", "model_final.pt"), weights_only=False)
    assert (final["config"]["num_crops_per_image"], final["epoch"]) == (2, 2)
    assert checksums(tmp_path, attempt=1)[0] == checksums(tmp_path)[4]
    assert len(checksums(tmp_path, attempt=1)) == 1 + 4
    assert adam_steps(tmp_path, attempt=1)[0] == adam_steps(tmp_path)[4]


def test_dints_searches_once_though_its_training_fails(analysis, tmp_path):
    watch(tmp_path / "first", fault="oom:1:5")  # the search has three steps
    algo = stock_template("dints", tmp_path / "work", analysis, workers=2)
    with pytest.raises(TrainingFailed, match="out of GPU memory"):
        algo.train(SMALL["dints"], search=True)
    folder = Path(algo.output_path)
    searched = report_of(folder, "search")
    assert searched["status"] == "finished"
    # The search's optimizer also holds the architecture's weights.
    assert checksums(tmp_path / "first", rank=0)[:4] == checksums(tmp_path / "first", rank=1)[:4]
    (run,) = runs_in(folder / "arch_ram0.8_fold0" / "mlflow.db")
    assert (run.info.status, run.steps["train_loss_arch"]) == ("FINISHED", [2, 3])

    watch(tmp_path / "second")
    algo.train(SMALL["dints"], search=True)
    assert report_of(folder, "search") == searched
    assert checksums(tmp_path / "second")[0] == checksums(tmp_path / "first")[4 + 4]
    assert [run.info.status for run in runs_in(folder / "model_fold0" / "mlflow.db")] == ["FAILED", "FINISHED"]
