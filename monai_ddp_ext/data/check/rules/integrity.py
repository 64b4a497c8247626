"""Files that are missing, unreadable or not finite."""

import os
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from monai_ddp_ext.data.check.cohort import Cohort
from monai_ddp_ext.data.check.files.summary import FileSummary, Summaries
from monai_ddp_ext.data.check.findings import CaseFinding, listed
from monai_ddp_ext.tracking.filestore.findings import counted


def find(cohort: Cohort, summaries: Summaries) -> Iterator[CaseFinding]:
    names = cache(_names_in)
    needs: dict[str, list[str]] = {}
    for (path, is_label), summary in summaries.items():
        if summary.missing:
            yield _missing(path, names)
        elif summary.damage:
            remedy = "Ask its owner for access" if "denied" in summary.damage else "Copy or export it again"
            yield CaseFinding("unreadable", path, summary.damage, remedy)
        elif summary.package:
            needs.setdefault(summary.package, []).append(path)
        elif summary.nan or summary.infinite:
            yield _non_finite(path, is_label, summary)
    for package, (first, *rest) in needs.items():
        which = f"this file and {len(rest):,} more" if rest else "this file"
        problem = f"MONAI needs the package {package} to read {which}"
        yield CaseFinding("missing_package", first, problem, f"Install it: pip install {package}")


def _non_finite(path: str, is_label: bool, summary: FileSummary) -> CaseFinding:
    counts = {"NaN (not a number)": summary.nan, "infinite": summary.infinite}
    found = listed(f"{counted(n, 'voxel')} {'is' if n == 1 else 'are'} {what}" for what, n in counts.items() if n)
    remedy = (
        "Export the label again, with whole numbers"
        if is_label
        else "Replace such values, in the file or by a transform"
    )
    return CaseFinding("non_finite", path, f"{found}, out of {summary.voxels:,}; one is enough to ruin a model", remedy)


def _missing(path: str, names: Callable[[str], dict[str, str]]) -> CaseFinding:
    if os.path.islink(path):
        problem = f"it is a link to {os.readlink(path)}, which does not exist"
        return CaseFinding("missing", path, problem, "Mount that disk, or correct the link")
    root, *parts = Path(os.path.normpath(path.replace("\\", "/"))).parts
    for part in parts:
        root = os.path.join(root, names(root).get(part.strip().lower(), part) if _absent(root, part) else part)
    if os.path.exists(root):
        cause = "backslashes" if os.sep == "/" and "\\" in path else "letter case or spaces"
        problem = f"the file does not exist, but {root} does: the two differ in {cause}"
        return CaseFinding("missing", path, problem, "Correct the path in the data list", root)
    return CaseFinding("missing", path, "the file does not exist", "Put it there, or leave the case out")


def _absent(folder: str, name: str) -> bool:
    return not os.path.exists(os.path.join(folder, name))


def _names_in(folder: str) -> dict[str, str]:
    try:
        return {name.strip().lower(): name for name in os.listdir(folder)}
    except (OSError, ValueError):
        return {}
