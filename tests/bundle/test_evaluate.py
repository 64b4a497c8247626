"""Evaluating and fine-tuning the example bundle, with the commands of the manual."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.matrix import toy

CONFIGS = Path(__file__).parents[2] / "apps" / "tissue_bundle" / "configs"
STOCK, OURS = ["monai.bundle", "run"], ["monai_ddp_ext", "bundle", "run"]


@pytest.fixture
def bundle(tmp_path):
    path = shutil.copytree(CONFIGS, tmp_path / "configs") / "train.json"
    small = {"patch": toy.EDGE, "network_def": {"_target_": "torch.nn.Conv3d", "in_channels": 1, "out_channels": 3}}
    small["network_def"]["kernel_size"] = 1
    path.write_text(json.dumps(json.loads(path.read_text()) | small))
    toy.write_cases(tmp_path / "studies")
    (tmp_path / "models").mkdir()
    weights = {"weight": torch.tensor([0.0, 1, 2]).reshape(3, 1, 1, 1, 1), "bias": torch.tensor([0, -0.55, -2.9])}
    torch.save(weights, tmp_path / "models" / "model.pt")
    return tmp_path


def run(bundle, command, config, *words):
    words = [sys.executable, "-m", *command, "--config_file", f"['configs/train.json','configs/{config}.json']", *words]
    done = subprocess.run(
        words, cwd=bundle, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def tables(folder):
    return {path.name: path.read_text() for path in folder.glob("*.csv")}


@pytest.mark.parametrize(("workers", "cases"), [(2, 5), pytest.param(3, 2, marks=pytest.mark.extended)])
def test_the_scores_and_the_files_are_those_of_one_process(bundle, workers, cases):
    (unfinished := bundle / "state" / "resume" / "epoch_000001.pt").parent.mkdir(parents=True)
    unfinished.write_text("another job's")
    run(bundle, STOCK, "evaluate", f"--val_cases={cases}", "--output_dir=one")
    flags = [f"--workers={workers}", "--state-dir=state", "--val_cases", str(cases), "--output_dir", "several"]
    output = run(bundle, OURS, "evaluate", *flags)
    assert tables(bundle / "several") == tables(bundle / "one") and len(tables(bundle / "one")) == 3
    assert re.findall(r"case_\d.nii.gz", tables(bundle / "several")["val_mean_dice_raw.csv"]) == toy.CASES[:cases]
    assert output.count("Metrics -- val_mean_dice") == 1 and output.endswith("Evaluation finished.\n")
    score = json.loads((bundle / "state" / "status.json").read_text())["score"]["last"]
    assert unfinished.exists() and tables(bundle / "one")["metrics.csv"] == f"val_mean_dice,{score}\n"


@pytest.mark.extended
def test_fine_tuning_starts_from_the_weights_and_leaves_them(bundle):
    before = (bundle / "models" / "model.pt").read_bytes()
    flags = ["--starting_weights#strict", "false", "--starting_weights#strict_shape", "false"]
    run(bundle, OURS, "finetune", "--workers=2", "--epochs", "1", "--val_cases", "1", *flags)
    tuned, original = (torch.load(bundle / folder / "model.pt")["bias"] for folder in ("finetuned", "models"))
    assert 0 < (tuned - original).abs().max() < 0.05 and (bundle / "models" / "model.pt").read_bytes() == before
