"""What a training's MLflow run records beside its curves: the cases and their split, the workers and the versions."""

import os
from collections.abc import Sequence
from contextlib import suppress

from monai_ddp_ext import __version__, notices
from monai_ddp_ext.data.cases import Case, files_of
from monai_ddp_ext.diagnose import versions

_LONGEST_TAG = 4000


def tag_runs(training: Sequence[Case], validation: Sequence[Case], workers: int, batch_size: object) -> None:
    installed = {**versions.installed(), "monai-ddp-ext": __version__}
    notices.tags.update(
        {
            "ddp.split": f"{len(training)} training, {len(validation)} validation",
            "ddp.training_cases": _names(training),
            "ddp.validation_cases": _names(validation),
            "ddp.workers": str(workers),
            "ddp.batch_size": f"{batch_size} per worker" if batch_size else "unknown",
            "ddp.versions": ", ".join(f"{name} {version}" for name, version in installed.items()),
        }
    )


def _names(cases: Sequence[Case]) -> str:
    """Each case's first file, without the folders that all share."""
    paths = sorted(files[0] for files in map(files_of, cases) if files)
    with suppress(ValueError):  # They are on several drives, or there is none.
        shared = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])
        paths = [os.path.relpath(path, shared) for path in paths]
    text = ", ".join(paths)
    if len(text) > _LONGEST_TAG:
        text = text[:_LONGEST_TAG].rpartition(", ")[0]
        text += f" and {len(paths) - text.count(', ') - 1} more"
    return text.encode(errors="backslashreplace").decode()
