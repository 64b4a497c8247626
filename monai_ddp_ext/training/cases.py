"""A training's cases as facts for a fingerprint: by their files' content, and their names within the data folder."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import takewhile
from pathlib import PureWindowsPath

from monai_ddp_ext.data.cases import Case, is_path
from monai_ddp_ext.data.checksums import file_checksums
from monai_ddp_ext.training.fingerprint import Facts, checksum


def case_facts(cases: Iterable[Case], name: str) -> Facts:
    """Each case counts once and in no order, so that another number of workers has the same facts."""
    distinct = list({repr(case): case for case in cases}.values())
    paths: dict[str, set[str]] = defaultdict(set)
    for case in distinct:
        for key, values in case.items():
            paths[key].update(filter(is_path, values))
    names = {key: _within_common_folder(files) for key, files in paths.items()}
    listed = [[[names[key].get(value, value) for value in values] for key, values in case.items()] for case in distinct]
    contents = file_checksums(set().union(*paths.values()))
    facts = {f"number of {name}": str(len(distinct)), f"list of {name}": checksum(sorted(map(repr, listed)))}
    for key, files in paths.items():
        if found := sorted((names[key][path], contents[path]) for path in files if path in contents):
            facts[f"{key} files of {name}".strip()] = checksum(found)
    return facts


def _within_common_folder(paths: set[str]) -> dict[str, str]:
    parts = {path: PureWindowsPath(path).parts for path in paths}  # which takes either separator
    levels = zip(*(each[:-1] for each in parts.values()), strict=False)
    common = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return {path: "/".join(each[common:]) for path, each in parts.items()}
