"""Decide which folders of a store are experiments and runs, and which ID each has."""

import hashlib
import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from monai_ddp_ext.tracking.filestore import layout
from monai_ddp_ext.tracking.filestore.fixes import MakeFolder, Remove
from monai_ddp_ext.tracking.filestore.layout import EXPERIMENT_ID, GENERATED_RUN_ID, META, MODELS, RUN_ID, TRASH
from monai_ddp_ext.tracking.filestore.metadata import Document
from monai_ddp_ext.tracking.filestore.scan import Scanner


@dataclass
class StoreEntry:
    """A folder and its ID. Where the two differ, repair moves the folder."""

    folder: Path
    id: str
    deleted: bool = False
    runs: list["StoreEntry"] = field(default_factory=list)
    inner_copies: list[Path] = field(default_factory=list)


def survey(scanner: Scanner) -> list[StoreEntry]:
    """The experiments with their runs, active ones first."""
    root = scanner.root
    folders, loose_runs = [], []
    if (root / TRASH).is_file():
        scanner.damage([scanner.finding("stray", root / TRASH)], Remove(root / TRASH), MakeFolder(root / TRASH))
    deleted = scanner.folders(root / TRASH) if os.path.isdir(root / TRASH) else []
    for folder in scanner.folders(root) + deleted:
        if folder in (root / TRASH, root / MODELS):
            continue
        if _is_alias(folder, root):
            scanner.discard("stray", folder, "a second name for another folder of the store")
        elif layout.describes_run(folder) and not layout.holds_runs(folder):
            loose_runs.append(folder)
        elif _is_experiment(folder):
            folders.append(folder)
        else:
            _foreign(scanner, folder, harmless=bool(EXPERIMENT_ID.fullmatch(folder.name)))
    experiments = _name_experiments(scanner, folders)
    runs = [(entry, folder) for entry in experiments for folder in _run_folders(scanner, entry, entry.folder)]
    by_id = {entry.id: entry for entry in experiments}
    for folder in loose_runs:
        if home := by_id.get(_recorded(folder, "experiment_id")) or next(iter(experiments), None):
            runs.append((home, folder))
        else:
            scanner.damage([scanner.finding("misplaced", folder, "a run with no experiment; create one first")])
    _name_runs(scanner, runs)
    return experiments


def _is_experiment(folder: Path) -> bool:
    if folder.name.isdecimal() and (os.path.lexists(folder / META) or (folder / "tags").is_dir()):
        return True
    if folder.name.isdecimal() and not (os.access(folder, os.R_OK | os.X_OK) and layout.has_entries(folder)):
        return True
    return _describes_experiment(folder) or layout.holds_runs(folder)


def _describes_experiment(folder: Path) -> bool:
    return b"artifact_location:" in layout.peek(folder / META)


def _run_folders(scanner: Scanner, experiment: StoreEntry, parent: Path) -> list[Path]:
    found = []
    for folder in scanner.folders(parent):
        if folder.name in (*layout.EXPERIMENT_FOLDERS, META):
            continue
        if _is_alias(folder, scanner.root):
            scanner.discard("stray", folder, "a second name for another folder of the store")
        elif layout.is_run(folder):
            found.append(folder)
        elif not os.access(folder, os.R_OK | os.X_OK):
            scanner.damage([scanner.finding("no_access", folder)])
        elif _describes_experiment(folder) and not folder.is_symlink():
            # `cp -r` onto an existing folder puts the copy inside it.
            experiment.inner_copies.append(folder)
            found += _run_folders(scanner, experiment, folder)
        else:
            _foreign(scanner, folder, harmless=not folder.name.startswith("."))
    return found


def _foreign(scanner: Scanner, folder: Path, harmless: bool) -> None:
    """A folder that is neither experiment nor run stays, unless MLflow trips over its name or its metadata."""
    holds_runs = layout.holds_runs(folder) or (os.access(folder, os.R_OK | os.X_OK) and layout.is_store(folder))
    if not harmless or os.path.lexists(folder / META):
        scanner.discard("stray", folder, "it holds runs; migrate them separately" if holds_runs else "")
    elif holds_runs:
        scanner.note("nested_store", folder)
    elif any(os.path.isdir(inner / "artifacts") for inner in (folder, *layout.subfolders(folder))):
        scanner.note("artifacts_only", folder)
    else:
        scanner.note("ignored_folder", folder)


def _is_alias(folder: Path, root: Path) -> bool:
    if not folder.is_symlink():
        return False
    target = folder.resolve()
    return target.is_relative_to(root) and target.name != folder.name


def _name_experiments(scanner: Scanner, folders: list[Path]) -> list[StoreEntry]:
    def rank(folder: Path) -> tuple[bool, bool, bool]:
        return folder.parent.name == TRASH, recorded[folder] != folder.name, not folder.name.isdecimal()

    recorded = {folder: _recorded(folder, "experiment_id") for folder in folders}
    taken: dict[str, StoreEntry] = {}
    for folder in sorted(folders, key=rank):
        original = taken.get(recorded[folder]) or taken.get(folder.name)
        if original and layout.holds_runs(folder) and _adds_nothing(folder, original.folder):
            scanner.discard("duplicate", folder, f"of {original.folder.relative_to(scanner.root)}")
            continue
        choices = [folder.name] if EXPERIMENT_ID.fullmatch(folder.name) else []
        if recorded[folder].isdecimal() and not os.path.lexists(folder.with_name(recorded[folder])):
            choices.append(recorded[folder])
        choices.append(str(int(_digest(folder, scanner.root)[:14], 16)))
        chosen = next(choice for choice in choices if choice not in taken)
        taken[chosen] = StoreEntry(folder, chosen, deleted=folder.parent == scanner.root / TRASH)
    return list(taken.values())


def _name_runs(scanner: Scanner, runs: list[tuple[StoreEntry, Path]]) -> None:
    claims: dict[str, list[tuple[StoreEntry, Path]]] = defaultdict(list)
    for experiment, folder in runs:
        claims[_claimed_id(folder) or _digest(folder, scanner.root)].append((experiment, folder))
    for run_id, rivals in claims.items():
        if len(rivals) > 1:
            rivals.sort(
                key=lambda rival: (
                    rival[1] != rival[0].folder / run_id,
                    _recorded(rival[1], "experiment_id") != rival[0].id,
                )
            )
        (experiment, original), *copies = rivals
        experiment.runs.append(StoreEntry(original, run_id, experiment.deleted))
        for experiment, copy in copies:
            if _adds_nothing(copy, original):
                scanner.discard("duplicate", copy, f"of {original.relative_to(scanner.root)}")
            else:
                experiment.runs.append(StoreEntry(copy, _digest(copy, scanner.root), experiment.deleted))


def _claimed_id(folder: Path) -> str | None:
    """The folder's name, unless someone renamed it."""
    if GENERATED_RUN_ID.fullmatch(folder.name):
        return folder.name
    recorded = _recorded(folder, "run_id") or _recorded(folder, "run_uuid")
    if GENERATED_RUN_ID.fullmatch(recorded):
        return recorded
    if start := GENERATED_RUN_ID.match(folder.name):
        return folder.name if recorded == folder.name and RUN_ID.fullmatch(recorded) else start[0]
    return folder.name if RUN_ID.fullmatch(folder.name) else None


def _recorded(folder: Path, key: str) -> str:
    return str(Document(layout.peek(folder / META)).fields.get(key, ""))


def _digest(folder: Path, root: Path) -> str:
    """A new ID that is the same at every scan, so that a repair or migration can be repeated."""
    return hashlib.sha256(os.fsencode(folder.relative_to(root))).hexdigest()[:32]


def _adds_nothing(copy: Path, original: Path) -> bool:
    """Whether each file of `copy`, metadata apart, is also in `original`, or is the start of its metric there."""
    try:
        for parent, _, names in os.walk(copy, onerror=_reraise):
            inner = Path(parent).relative_to(copy)
            for name in names:
                ours, theirs = copy / inner / name, original / inner / name
                if name == META and "artifacts" not in inner.parts:
                    if theirs.exists() or inner == Path():
                        continue
                    return False
                if not (ours.is_file() and theirs.is_file() and _starts(ours, theirs, "metrics" in inner.parts)):
                    return False
    except OSError:
        return False
    return True


def _starts(ours: Path, theirs: Path, may_grow: bool) -> bool:
    with ours.open("rb") as part, theirs.open("rb") as whole:
        while block := part.read(1 << 20):
            if block != whole.read(len(block)):
                return False
        return may_grow or not whole.read(1)


def _reraise(failure: OSError) -> None:
    raise failure
