"""A checkpoint that does not fit the network, or that torch will not load."""

import re

from monai_ddp_ext.diagnose.logs.patterns.pattern import Advice, ErrorPattern, ErrorText, innermost

_KEYS = r"""{} key\(s\) in state_dict: *['"]?([\w.]+)"""
_WRAPPING = (
    *("model", "state_dict", "model_state_dict", "net", "network", "network_weights", "model_state", "weights"),
    *("epoch", "optimizer", "optimizer_state_dict", "best_acc", "best_metric", "global_step"),
)
_WEIGHTS = _WRAPPING[:8]
_RESIZED = re.compile(r"size mismatch for ([\w.]+): .{0,40}?(\[[\d, ]*\]).{0,80}?(\[[\d, ]*\])")


def _state_dict(error: ErrorText) -> Advice:
    missing, unexpected = (re.search(_KEYS.format(kind), error.whole) for kind in ("Missing", "Unexpected"))
    wanted, saved = (found[1] if found else "" for found in (missing, unexpected))
    if unexpected and saved in _WRAPPING:
        listed = re.findall(r"\w+", error.whole[unexpected.start(1) :][:200])
        entry = next((name for name in listed if name in _WEIGHTS), None)
        how = f"load checkpoint['{entry}']" if entry else "load the entry that holds them"
        return Advice(f"The file is a dictionary that wraps the weights: {how}, not the whole of it.")
    for prefix, wrapper in (("module.", "DDP or DataParallel"), ("_orig_mod.", "torch.compile")):
        # Any key will do: a long message is shortened in the middle, where the second list starts.
        if re.search(rf"(?<![\w./]){re.escape(prefix)}(?!py\b)", error.whole) and not wanted.startswith(prefix):
            return Advice(
                f"The weights were saved from under {wrapper}, so each key starts with '{prefix}'. Strip that, with "
                f"torch.nn.modules.utils.consume_prefix_in_state_dict_if_present(weights, '{prefix}')."
            )
        if wanted.startswith(prefix) and not saved.startswith(prefix):
            return Advice(
                f"The network is wrapped by {wrapper}, so it expects keys that start with '{prefix}'. Load the "
                "weights before wrapping it."
            )
    if resized := _RESIZED.search(error.whole):
        return Advice(
            f"{resized[1]} is {resized[2]} in the checkpoint and {resized[3]} in the network. Build the network as it "
            "was saved. If you changed the labels or channels, start without these weights (MONAI Label: "
            "use_pretrained_model false), or load the layers that fit with monai.networks.copy_model_state."
        )
    return Advice()


def _weights_only(error: ErrorText) -> Advice:
    refused = re.search(r"Unsupported global: GLOBAL ([\w.]+)", error.whole)
    return Advice(
        f"Since torch 2.6, torch.load reads only tensors, and this file holds {refused[1] if refused else 'more'}. If "
        "you trust the file, pass weights_only=False (or set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1), or allow that type "
        "with torch.serialization.add_safe_globals."
    )


_DAMAGED = (
    "The checkpoint is cut short or is no checkpoint, as after a broken download or a full disk. Download it again, "
    "or use an earlier one."
)
_UNWRAP = (
    "The file does not have the entries that the code expects. Print torch.load(file).keys(), and load the entry that "
    "holds the weights; in CheckpointLoader, use those names in load_dict."
)

PATTERNS = (
    ErrorPattern(
        "checkpoint_mismatch",
        r"Error\(s\) in loading state_?dict|(Missing|Unexpected) key\(s\) in state_dict"
        r"|size mismatch for [\w.]+: copying a param",
        remedy=_state_dict,
    ),
    ErrorPattern(
        "checkpoint_mismatch",
        r"Weights only load failed|WeightsUnpickler error|Unsupported global: GLOBAL"
        r"|Cannot use \W*weights_only=True\W* with",
        remedy=_weights_only,
    ),
    ErrorPattern(
        "checkpoint_mismatch",
        r"Object labeled by .{1,100} is not found in the checkpoint|Expected state_dict to be dict-like"
        r"|OrderedDict\W? object has no attribute \W?(to|eval|train|cuda|parameters|state_dict)\b",
        remedy=_UNWRAP,
    ),
    ErrorPattern(
        "checkpoint_mismatch", r"^KeyError\W+(\w*state_dict|network_weights|[\w.]+\.(weight|bias))\W*$", remedy=_UNWRAP
    ),
    ErrorPattern(
        "checkpoint_mismatch",
        r"^KeyError",
        where=r"(\.load_state_dict\(|torch\.load\(.*\)\[|\b(checkpoint|ckpt)\[).*\Z|" + innermost(r"in load_from\b"),
        remedy=_UNWRAP,
    ),
    ErrorPattern(
        "checkpoint_mismatch",
        r"loaded state dict (contains a parameter group that|has a different number of parameter groups)",
        remedy="The optimizer's state was saved for other parameters. Load only the network's weights.",
    ),
    ErrorPattern(
        "checkpoint_mismatch",
        r"Epoch count \(\d+\) in checkpoint is larger",
        remedy="The checkpoint is already past max_epochs. Raise max_epochs, or load only the network's weights.",
    ),
    ErrorPattern(
        "checkpoint_mismatch",
        r"PytorchStreamReader failed (reading|locating)|failed finding central directory|Invalid magic number; corrupt"
        r"|UnpicklingError: invalid load key, .[<v].",  # a web page, or a Git LFS pointer
        remedy=_DAMAGED,
    ),
    ErrorPattern(
        "checkpoint_mismatch",
        r"^EOFError|invalid load key|pickle data was truncated|unexpected EOF|^OSError: \[Errno 22\]",
        where=r"torch[/\\]+serialization\.py.* in (_legacy_)?load\b",
        remedy=_DAMAGED,
    ),
    ErrorPattern("checkpoint_mismatch", r"^$", where=innermost(r"in load_state_dict\b")),
)
