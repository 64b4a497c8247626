"""Shapes that do not fit a batch, the network or the loss."""

import re

from monai_ddp_ext.diagnose.logs.patterns.pattern import Advice, ErrorPattern, ErrorText, innermost

_SIZES_DIFFER = r"The size of tensor a \(\d+\) must match"
_STRIDES = (
    "The network cannot take this size. Each side of the patch must be a multiple of the product of its strides "
    "(mostly 16 or 32): pad with DivisiblePadd, or change the crop and the inferer's roi_size."
)
_AGAINST_LABEL = (
    "The prediction and the label differ in shape. If in channels, check out_channels, and set to_onehot_y=True for a "
    "label of class numbers (False for a one-hot label). If in size, give image and label the same spatial transforms."
)


def _collation(error: ErrorText) -> Advice:
    key = re.search(r"Collate error on the key \W?(\w+)", error.whole)
    where = f", at the key '{key[1]}'" if key else ""
    return Advice(
        f"The cases of one batch differ in shape{where}. Bring them to one size with ResizeWithPadOrCropd, or with "
        "SpatialPadd and a crop; or use collate_fn=pad_list_data_collate, or a batch size of 1."
    )


def _channels(error: ErrorText) -> Advice:
    counts = re.search(r"to have (\d+) channels, but got (\d+)", error.message)
    fact = f"The layer's in_channels is {counts[1]}, but its input has {counts[2]}. " if counts else ""
    return Advice(
        f"{fact}A batch must be (batch, channels, *size). Put EnsureChannelFirstd after LoadImaged, once, and make "
        "the network's in_channels and spatial_dims fit the images."
    )


PATTERNS = (
    ErrorPattern(
        "shape_mismatch",
        r"stack expects each tensor to be equal size|each element in list of batch should be of equal size"
        r"|Trying to resize storage that is not resizable|Collate error on the key",
        remedy=_collation,
    ),
    ErrorPattern("shape_mismatch", r"Sizes of tensors must|^$", where=innermost(r"in \w*collate"), remedy=_collation),
    ErrorPattern(
        "shape_mismatch",
        r"Expected more than 1 value per channel when training",
        remedy="BatchNorm got a single value for each channel: a batch of one, at a layer of size 1. Use "
        "drop_last=True with a batch of at least 2 for each worker, a larger patch, or another norm.",
    ),
    ErrorPattern(
        "shape_mismatch",
        r"Expected more than 1 spatial element|(Calculated padded input size.{0,100})?Kernel size can.t be greater"
        r"|(Given input size.{0,100})?Output size is too small|input image \(T: .{0,40} smaller than kernel size",
        remedy="The input is too small for the network's depth. Use a larger patch, pad with SpatialPadd, or use "
        "fewer strides.",
    ),
    ErrorPattern(
        "shape_mismatch",
        r"Sizes of tensors must match except in dim|spatial dim(s|ensions) .{0,200}(must|should) be divisible by"
        r"|input image size \(img_size\) should be divisible",
        remedy=_STRIDES,
    ),
    ErrorPattern("shape_mismatch", _SIZES_DIFFER, where=r"networks[/\\]+(nets|blocks|layers)", remedy=_STRIDES),
    ErrorPattern("shape_mismatch", _SIZES_DIFFER, where=r"loss(es[/\\]|\.py)|metrics[/\\]", remedy=_AGAINST_LABEL),
    ErrorPattern(
        "shape_mismatch",
        r"ground truth has differ\w+ shape|(y_pred|seg_pred|pred)\b.{0,100} should have (the )?same shape"
        r"|shapes (of y_pred and y )?do ?n.?t match, |Target size \(.{0,80} must be the same as input size"
        r"|Using a target size .{0,150} is deprecated|Expected input batch_size \(\d+\) to match target"
        r"|Expected target size|only batches of spatial targets|size mismatch \(got input"
        r"|input and target batch or spatial sizes don.t match|labels should have a channel with length equal to one"
        r"|number of channels for target is neither|number of dimensions for input and target should be the same"
        r"|Index tensor must have (the )?same (number of )?dimensions|Expected index \[.{0,60} to be \w+ \w* ?than self"
        r"|1D target tensor expected|multi-target not supported|weight tensor should be defined either for all"
        r"|the length of the \W?weight\W? sequence should be the same|y_pred should have (at least )?\w+ dimensions",
        remedy=_AGAINST_LABEL,
    ),
    ErrorPattern(
        "shape_mismatch",
        r"Given (groups|transposed)=\d+, weight of size|expected input ?\[[\d, ]+\] to have \d+ channels"
        r"|Expected \dD \(unbatched\) or \dD|Expected \d-dimensional input for|expected \dD (or \dD )?input \(got"
        r"|running_mean should contain \d+ elements|Given normalized_shape=|size at dim=\d to match num_features"
        r"|Expected weight to be a vector of size equal to the number of channels"
        r"|len\(\w+_size\) \d different from spatial dims",
        remedy=_channels,
    ),
    ErrorPattern(
        "shape_mismatch",
        rf"{_SIZES_DIFFER}|mat1 and mat2 shapes cannot be multiplied|size mismatch, m1:|Sequence must have length \d"
        r"|shape \W?\[[-\d, ]+\]\W? is invalid for input of size|operands could not be broadcast together"
        r"|could not broadcast input array from shape|The expanded size of the tensor \(\d+\) must match"
        r"|The shape of the mask \[|output with shape \[.{0,80} match the broadcast shape"
        r"|Tensors must have same number of dimensions|all input arrays must have the same shape"
        r"|Label shape .{0,80} is different from image shape|Input and output must have the same number of spatial"
        r"|^[\w.]*Error: (\w+ )?shape mismatch|Error while processing rearrange-reduction",
    ),
)
