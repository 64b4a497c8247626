"""The four stock templates, shrunk by overrides alone. AUTO3DSEG_TEMPLATES names a checkout of them."""

import os

import pytest

from monai_ddp_ext.auto3dseg import algos
from tests.auto3dseg.helping import WATCHED, generate

_LOADING = {"num_workers": 1, "num_workers_validation": 0, "num_cache_workers": 1, "num_images_per_batch": 1}
_EPOCHS = {"num_epochs": 3, "num_epochs_per_validation": 1, "optimizer": WATCHED}
_ROUNDS = {"auto_scale_allowed": False, "adapt_valid_mode": False, "num_crops_per_image": 1, "num_patches_per_iter": 1}
_SEGRESNET = {**_EPOCHS, "num_workers": 0, "network#init_filters": 4, "cache_rate": 1}
SMALL = {
    "segresnet": _SEGRESNET,
    "segresnet2d": _SEGRESNET,
    "swinunetr": {**_EPOCHS, **_LOADING, **_ROUNDS, "use_pretrain": False, "network#feature_size": 12},
    "dints": {**_EPOCHS, **_LOADING, **_ROUNDS, "num_warmup_epochs": 1},
}
_NARROW_DINTS = {
    "training_network#dints_space#channel_mul": 0.125,
    "searching_network#dints_space#channel_mul": 0.125,
    "searching_network#dints_space#num_blocks": 4,
}
MODEL_FOLDER = {"segresnet": "model", "segresnet2d": "model", "swinunetr": "model_fold0", "dints": "model_fold0"}


def checkout():
    return os.environ.get("AUTO3DSEG_TEMPLATES") or pytest.skip("AUTO3DSEG_TEMPLATES names no checkout")


def stock_template(name, work, analysis, **settings):
    algo = generate(work, algos(checkout(), name, **settings), analysis)
    if name == "dints":  # its training parameters do not reach its networks, which take 4 GB a worker
        algo.export_to_disk(str(work), "dints_0", fill_with_datastats=False, **_NARROW_DINTS)
    return algo
