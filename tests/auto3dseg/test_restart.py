"""The settings with which each kind of template goes on."""

import pytest
import torch
import yaml

from monai_ddp_ext.auto3dseg.command import Command
from monai_ddp_ext.auto3dseg.restart import plan_restart, with_settings
from monai_ddp_ext.auto3dseg.snapshots import Snapshot

SEGRESNET = {"finetune": {"enabled": False}, "batch_size": 1, "roi_size": [8, 8, 8]}
DINTS = {"finetune": {"activate_finetune": False, "overwrite": {"num_epochs": 20}}}
SWINUNETR = {"finetune": {"activate": False}}


@pytest.fixture
def restart(tmp_path):
    """Save checkpoints in order. Returns the plan, the config that the script would have, and its command."""

    def plan(config, checkpoints, snapshot=None, **params):
        (tmp_path / "configs").mkdir(exist_ok=True)
        (tmp_path / "configs" / "hyper_parameters.yaml").write_text(yaml.safe_dump(config))
        for name, content in checkpoints.items():
            torch.save({"state_dict": {"weight": torch.ones(1)}, **content}, tmp_path / name)
        command = Command.training(tmp_path, params)
        planned = plan_restart(command, command.config(), [str(tmp_path / name) for name in checkpoints], snapshot)
        changed = Command.parse(with_settings(command, command.config(), planned.settings, tmp_path / "r.json").argv)
        return planned, changed.config(), changed

    return plan


def test_segresnet_takes_the_latest_weights_and_the_best_score(restart, tmp_path):
    saved = {"model.pt": {"epoch": 2, "best_metric": 0.8}, "model_final.pt": {"epoch": 5, "best_metric": -1}}
    planned, config, command = restart(SEGRESNET, saved, pretrained_ckpt_name="mine.pt", num_epochs=9)
    assert (planned.epoch, config["start_epoch"], config["best_metric"]) == (5, 5, 0.8)
    assert config["pretrained_ckpt_name"] == str(tmp_path / "model_final.pt")
    assert set(command.flags) == {"config_file", "num_epochs"}, "the template would save a flag into its config"


def test_files_of_an_earlier_training_are_not_loaded(restart):
    restart(SEGRESNET, {"model.pt": {"epoch": 90, "best_metric": 0.9}})
    assert restart(SEGRESNET, {})[0].weights is None
    assert restart(SEGRESNET, {"model_final.pt": {"epoch": 0}})[1]["best_metric"] == -1


def test_segresnet_keeps_the_sizes_that_it_chose(restart):
    rewritten = SEGRESNET | {"auto_scale_allowed": True, "auto_scale_roi": True, "num_crops_per_image": 4}
    assert restart(rewritten, {})[1]["batch_size"] == 4
    _, config, _ = restart(rewritten, {"model_final.pt": {"epoch": 8}}, batch_size=2)
    assert (config["start_epoch"], config["batch_size"], config["auto_scale_roi"]) == (11, 4, False)


def test_dints_keeps_the_schedule_that_was_asked_for(restart, tmp_path):
    _, config, _ = restart(DINTS, {"best_metric_model.pt": {}, "current_model.pt": {}})
    weights = str(tmp_path / "current_model.pt")
    assert config["finetune"] == {"activate_finetune": True, "overwrite": {}, "pretrained_ckpt_name": weights}
    _, config, _ = restart(DINTS, {"current_model.pt": {}}, **{"finetune#activate_finetune": True})
    assert config["finetune#overwrite"] == {"num_epochs": 20}


def test_swinunetr_takes_its_best_weights(restart, tmp_path):
    _, config, _ = restart(SWINUNETR, {"best_metric_model.pt": {}})
    assert config["finetune"] == {"activate": True, "pretrained_ckpt_name": str(tmp_path / "best_metric_model.pt")}


def test_a_snapshot_brings_its_own_weights_and_epoch(restart, tmp_path):
    saved = {"model.pt": {"epoch": 5, "best_metric": 0.8}}
    planned, config, _ = restart(SEGRESNET, saved, Snapshot(tmp_path / "weights_4.pt", 4, {"optimizers": {0: {}}}))
    assert (config["start_epoch"], config["best_metric"]) == (4, 0.8)
    assert config["pretrained_ckpt_name"] == str(tmp_path / "weights_4.pt") and "optimizer's state" in str(planned)
    assert "a new optimizer" in str(restart(SEGRESNET, saved)[0])


@pytest.mark.parametrize("rest", ["", "- best_avg_dice_sc", "- best_avg_dice_score: 0."])
def test_a_best_model_whose_row_is_missing_or_torn_gets_it_once(restart, tmp_path, rest):
    progress = tmp_path / "progress.yaml"
    progress.write_text("- {best_avg_dice_score: 0.5, best_avg_dice_score_epoch: 1}\n" + rest)
    for _ in range(2):
        restart(SEGRESNET, {"model.pt": {"epoch": 2, "best_metric": 0.8}})[0].complete_progress()
    assert [row["best_avg_dice_score"] for row in yaml.safe_load(progress.read_text())] == [0.5, 0.8]
    assert (tmp_path / "progress.damaged_1.yaml").exists() == bool(rest)


@pytest.mark.parametrize("config", [{}, SEGRESNET, DINTS, SWINUNETR])
def test_what_no_setting_can_load_starts_from_the_beginning(restart, config):
    planned, _, _ = restart(config, {"search_code_latest.pt": {}})
    assert planned.settings == {} and "from the beginning" in str(planned)
