"""The names and arguments that MONAI has removed, and what replaced them. Compiled from its release tags."""

import re
from typing import NamedTuple


class Removal(NamedTuple):
    release: str
    """The first one without it."""
    replacement: str | None
    owners: str = ""
    """For an argument, a pattern for the classes that had it."""

    def applies_to(self, owner: str) -> bool:
        return bool(re.search(self.owners, owner))

    def advice(self, what: str) -> str:
        todo = f"Use {self.replacement} in its place." if self.replacement else "Leave it out."
        return f"MONAI {self.release} and later no longer have {what}. {todo}"


def _transform(name: str, release: str, replacement: str, arguments: str = "") -> dict[str, Removal]:
    """A transform, and its dictionary form under all three of its names."""
    keyed = Removal(release, f"{replacement}d(keys{f', {arguments}' * bool(arguments)})")
    forms = dict.fromkeys((f"{name}d", f"{name}D", f"{name}Dict"), keyed)
    return {name: Removal(release, f"{replacement}({arguments})"), **forms}


NAMES = {
    **_transform("AddChannel", "1.3", "EnsureChannelFirst", "channel_dim='no_channel'"),
    **_transform("AsChannelFirst", "1.3", "EnsureChannelFirst", "channel_dim=-1"),
    **_transform("SplitChannel", "1.3", "SplitDim"),
    **_transform("SplitOnGrid", "1.2", "GridSplit", "grid=..."),
    **_transform("TileOnGrid", "1.2", "GridPatch", "patch_size=..."),
    **_transform("LoadNifti", "0.6", "LoadImage"),
    **_transform("LoadPNG", "0.6", "LoadImage"),
    **_transform("LoadNumpy", "0.6", "LoadImage"),
    "NiftiDataset": Removal("0.6", "ImageDataset"),
    "DynUNetV1": Removal("0.8.1", "DynUNet"),
    "TransformInverter": Removal("0.8.1", "the transform Invertd"),
    "SegmentationSaver": Removal("0.9.1", "the transform SaveImaged"),
    "TorchVisionFullyConvModel": Removal("0.9.1", "TorchVisionFCModel"),
    "compute_meandice": Removal("1.2", "compute_dice"),
    "NiftiSaver": Removal("1.2", "the transform SaveImage"),
    "PNGSaver": Removal("1.2", "the transform SaveImage"),
    "write_nifti": Removal("1.2", "monai.data.NibabelWriter"),
    "write_png": Removal("1.2", "monai.data.PILWriter"),
    "InverseKeys": Removal("1.2", "TraceKeys"),
    "SmartCachePatchWSIDataset": Removal("1.2", "SmartCacheDataset with PatchWSIDataset"),
    "MaskedInferenceWSIDataset": Removal("1.2", "MaskedPatchWSIDataset"),
    "compute_meaniou": Removal("1.3", "compute_iou"),
    "create_multigpu_supervised_trainer": Removal("1.3", "SupervisedTrainer"),
    "create_multigpu_supervised_evaluator": Removal("1.3", "SupervisedEvaluator"),
    "IgniteMetric": Removal("1.4", "IgniteMetricHandler"),
    "AlgoEnsembleKeys": Removal("1.4", "AlgoKeys"),
    "compute_percent_hausdorff_distance": Removal("1.5", "compute_hausdorff_distance(percentile=...)"),
}

_METRICS = "DiceMetric|MeanDice|compute_meandice|ROCAUC|compute_roc_auc"
ARGUMENTS = {
    **dict.fromkeys(
        ("to_onehot_y", "sigmoid", "mutually_exclusive"),
        Removal("0.6", "the transforms Activations and AsDiscrete, before the metric,", _METRICS),
    ),
    "post_transform": Removal("0.6", "postprocessing", "Trainer|Evaluator|Workflow"),
    "logger_handler": Removal("0.8.1", None, "Stats"),
    "n_classes": Removal("1.0", "num_classes (for AsDiscrete, to_onehot=N)", "AsDiscrete|Net|TorchVision"),
    "num_classes": Removal("1.0", "to_onehot=N", "AsDiscrete"),
    "threshold_values": Removal("1.0", "threshold=0.5", "AsDiscrete"),
    "logit_thresh": Removal("1.0", "threshold", "AsDiscrete"),
    "as_tensor_output": Removal("1.0", None, "Affine|Elastic|Resample"),
    "dimensions": Removal("1.2", "spatial_dims", "Net|net|Encoder|Convolution|ResidualUnit|UpSample|Guidance"),
    **dict.fromkeys(
        ("meta_keys", "meta_key_postfix"),
        Removal("1.3", None, "Spacing|Orientation|Crop|Resample|EnsureChannelFirst"),
    ),
    "epoch_interval": Removal("1.3", "epoch_log", "TensorBoard"),
    "iteration_interval": Removal("1.3", "iteration_log", "TensorBoard"),
    "pos_embed": Removal("1.4", "proj_type", "UNETR|ViT|PatchEmbedding"),
    "ce_weight": Removal("1.4", "weight", "DiceCE"),
    "focal_weight": Removal("1.4", "weight", "DiceFocal"),
    "img_size": Removal("1.5", None, "SwinUNETR"),
    "return_state_dict": Removal("1.5", None, "^load$"),
    "workflow": Removal("1.5", "workflow_type", "Workflow"),
}
