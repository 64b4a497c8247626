"""For each fault of `everyday.py`: its cause, and words that the remedy must have."""

_BY_CAUSE = {
    "bad_case": {
        "missing file": "Restore liver 7.nii.gz",
        "missing file in a loader's worker": "Restore gone.nii.gz",
        "empty file": "remove empty.nii.gz",
        "no image": "remove page.nii.gz",
        "cut file": "cut short",
        "damaged array": "cannot be read",
        "too small": "SpatialPadd",
    },
    "label_out_of_range": {
        "label in the loss": "value 7, but there are only 2 classes",
        "label in cross entropy": "value 5",
        "label in a transform": "value 4",
    },
    "transform_failed": {
        "missing key": "ScaleIntensityd failed on the key 'img'",
        "4D case": "RandCropByPosNegLabeld failed. The case has more or fewer dimensions",
        "no metadata": "EnsureChannelFirstd failed",
        "label of another size": "RandCropByPosNegLabeld failed",
        "own function": "Lambdad failed",
    },
    "shape_mismatch": {
        "collation": "at the key 'image'",
        "collation in a loader's worker": "pad_list_data_collate",
        **dict.fromkeys(("strides", "strides in a sum", "strides of SwinUNETR"), "DivisiblePadd"),
        "too deep": "larger patch",
        **dict.fromkeys(("against the label", "one-hot label", "metric"), "to_onehot_y"),
        "channels": "in_channels is 1, but its input has 4",
        "2D batch": "spatial_dims",
        "BatchNorm": "drop_last",
    },
    "checkpoint_mismatch": {
        "other network": "copy_model_state",
        "other classes": "use_pretrained_model",
        "module prefix": "starts with 'module.'",
        "wrapped network": "before wrapping",
        "wrapping dictionary": "checkpoint['state_dict']",
        "other entry": "checkpoint['net']",
        "weights_only": "weights_only=False",
        "half a checkpoint": "cut short",
    },
    "version_mismatch": {
        "removed transform": "EnsureChannelFirstd(keys, channel_dim='no_channel')",
        "removed attribute": "channel_dim=-1",
        "removed argument": "proj_type",
        "removed img_size": "Leave it out",
        "removed target": "EnsureChannelFirstd",
        "removed module": "no such module",
        "meta_dict": "image_only=False",
    },
    "missing_package": {
        "package": "pip install pyamg",
        "optional package": "pip install openslide-python",
        "own module": "PYTHONPATH",
        "reader": "pip install nibabel",
    },
    "config_error": {
        "target": "Did you mean 'DiceCELoss'?",
        "own target": "PYTHONPATH",
        "argument": "Did you mean 'softmax'?",
        "missing argument": "Spacingd",
        "reference": "Did you mean 'network'?",
        "expression": "$import",
        "data list": "Correct that path",
    },
    "open_files": {"descriptors": "ulimit"},
    "exception": dict.fromkeys(
        ("own argument", "own index", "own key in a bundle", "missing output folder"), "Fix the error"
    ),
}
EXPECTED = {name: (cause, words) for cause, faults in _BY_CAUSE.items() for name, words in faults.items()}
