"""A small Auto3DSeg template: one SegResNet, trained on whole volumes of one size."""

import os

from monai.apps.auto3dseg import BundleAlgo
from monai.bundle import ConfigParser


class TissueAlgo(BundleAlgo):
    def fill_template_config(self, data_stats_filename, algo_path, **kwargs):
        source = ConfigParser.load_config_file(self.data_list_file)
        labels = ConfigParser.load_config_file(data_stats_filename)["stats_summary"]["label_stats"]["labels"]
        filled = {
            "bundle_root": os.path.abspath(algo_path),
            "data_file_base_dir": os.path.abspath(source["dataroot"]),
            "data_list_file_path": os.path.abspath(source["datalist"]),
            "output_classes": max(labels) + 1,
            "fold": kwargs.get("fold", 0),
        }
        for name in ("mlflow_tracking_uri", "mlflow_experiment_name"):
            if getattr(self, name, None):  # MONAI 1.3.0 has neither.
                filled[name] = getattr(self, name)
        path = os.path.join(algo_path, "configs", "hyper_parameters.yaml")
        ConfigParser.export_config_file(ConfigParser.load_config_file(path) | filled, path, fmt="yaml", sort_keys=False)
        return {"hyper_parameters.yaml": filled}
