"""The integrations go on with the trainings that commit c1ad97a left, in another folder."""

import pytest
import yaml

from monai_ddp_ext.errors import TrainingFailed
from tests.matrix import drivers
from tests.released.restoring import copy, read, rewrite_paths


def assert_continues(driver, name):
    job = driver.run()
    assert (job.error, job.epochs) == (None, [3, 4]), job.output
    assert job.weights[0] == read(f"{name}_weights")[2]


@pytest.mark.parametrize(("name", "integration"), [("bundle", drivers.Bundle), ("label", drivers.Label)])
def test_an_unfinished_training_is_continued(tmp_path, name, integration):
    driver = integration(tmp_path)
    copy(f"{name}_unfinished", driver.work)
    assert_continues(driver, name)


def test_an_unfinished_algo_has_no_score_until_it_is_continued(tmp_path):
    driver = drivers.Auto3DSeg(tmp_path)
    copy("auto3dseg_unfinished", driver.work)
    rewrite_paths(driver.state_dir / "training.json", "auto3dseg", tmp_path)
    with pytest.raises(TrainingFailed, match="did not finish"):
        driver.saved_algo()["algo_instance"].get_score()
    assert_continues(driver, "auto3dseg")
    assert driver.saved_algo()["is_trained"]


def test_a_finished_algo_keeps_its_score(tmp_path):
    driver = drivers.Auto3DSeg(tmp_path)
    copy("auto3dseg_finished", driver.work)
    progress = yaml.safe_load((driver.algo_folder / "model" / "progress.yaml").read_text())
    saved = driver.saved_algo()
    assert saved["is_trained"] and saved["best_metric"] == progress[-1]["best_avg_dice_score"]
