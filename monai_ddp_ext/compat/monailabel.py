"""MONAI Label 0.8.5 and later."""

from monai_ddp_ext.compat.private import PrivateNames

_BASIC = "monailabel.tasks.train.basic_train:BasicTrainTask"
_BUNDLE = "monailabel.tasks.train.bundle:BundleTrainTask"

BASIC_TASK = PrivateNames(
    "monailabel",
    "Supervising this model's training",
    *(f"{_BASIC}.{name}" for name in ("_device", "_dataset", "_create_network_and_optimizer", "_create_trainer")),
    *("_config", "_model_dir", "_load_path", "_publish_path", "_key_metric_filename"),
    *("_stats_path", "_tracking", "_tracking_uri", "_find_unused_parameters", "_labels"),
)
BUNDLE_TASK = PrivateNames(
    "monailabel", "Supervising this bundle's training", f"{_BUNDLE}._partition_datalist", f"{_BUNDLE}._load_checkpoint"
)
PUBLISHER = PrivateNames("monailabel", "Safe publishing", "_publish_path", "_stats_path")
INFERS = PrivateNames("monailabel", "Finding the pretrained file that an app serves", "_infers")
PAGES = PrivateNames("monailabel", "Serving a training's progress", "_trainers")
APP = PrivateNames("monailabel", "Inspecting an app", "_trainers")
