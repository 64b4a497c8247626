"""The model zoo's unmodified configs. MONAI_MODEL_ZOO names the `models` folder of a checkout."""

import json
import os
import subprocess
import sys

import pytest
from monai.bundle import ConfigParser

from benchmarks.bundle_zoo_recipes import RECIPES
from monai_ddp_ext.bundle.config import read_config
from tests.bundle.test_run import call

pytestmark = pytest.mark.extended

BY_NAME = {recipe.name: recipe for recipe in RECIPES}


def test_every_config_merges_as_in_monai(zoo):
    for recipe in RECIPES:
        parser = ConfigParser(ConfigParser.load_config_files(recipe.files(zoo)))
        parser.resolve_macro_and_relative_ids()
        assert json.dumps(read_config(recipe.files(zoo))).replace("#", "::") == json.dumps(parser.get()), recipe.name


@pytest.mark.parametrize("name", ["spleen_ct_segmentation", "pancreas_ct_dints_segmentation", "segmentation_template"])
def test_the_command_trains_on_two_workers(zoo, tmp_path, name):
    recipe = BY_NAME[name]
    (tmp_path / "args.json").write_text(json.dumps({"config_file": recipe.files(zoo), **recipe.prepare(zoo, tmp_path)}))
    code, output = call(tmp_path, os.environ, "monai-ddp", "bundle", "run", "--workers", 2, "--args_file", "args.json")
    assert code == 0 and "Training on 2 worker(s)" in output, output
    assert list(tmp_path.rglob("model*.pt"))


def test_every_recipe_trains_to_equal_weights(zoo):
    sweep = subprocess.run([sys.executable, "-m", "benchmarks.bundle_zoo", zoo], capture_output=True, text=True)
    assert sweep.returncode == 0, sweep.stdout + sweep.stderr
