"""The spool: what one process has logged to one run and MLflow does not have yet.

A spool is a folder with `run.json`, which says where the run goes and how it ended, and one numbered file for each
batch. Files appear by rename and go once delivered, so a kill leaves no half batch. Whoever holds `lock` owns the
folder; the system frees that lock when its holder dies, which is how a killed run is recognised.

Once a batch's points are delivered, its other items move to one more batch, the held one. They can wait there for any
time without keeping later points back.
"""

import json
import logging
import os
import shutil
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from filelock import FileLock

from monai_ddp_ext.atomic import PARTIAL_SUFFIX, write_json
from monai_ddp_ext.errors import UsageError

logger = logging.getLogger(__name__)

FORMAT = 1
MAX_POINTS = 1_000_000
_HEADER = "run.json"
_BATCH = ".batch"
_HELD = f"held-0{_BATCH}"  # To a release that holds no items, this is the last batch, with no points.

Status = Literal["FINISHED", "FAILED", "KILLED"]


class Point(NamedTuple):
    key: str
    value: float
    timestamp: int
    step: int
    repeat: int = 0  # how many points the training gave this key and step before


@dataclass
class Batch:
    points: list[Point] = field(default_factory=list)
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    datasets: list[dict[str, Any]] = field(default_factory=list)
    artifacts: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def extend(self, later: "Batch") -> None:
        self.points += map(Point._make, later.points)
        self.params |= later.params
        self.tags |= later.tags
        self.datasets += later.datasets
        self.artifacts += later.artifacts


@dataclass(frozen=True)
class Header:
    """A run as its spool knows it. `token` names the run from the start; MLflow's `run_id` comes when it answers."""

    uri: str
    experiment: str
    name: str
    token: str
    started: int
    run_id: str | None = None
    artifact_location: str | None = None
    continued: bool = False  # another spool had this run before, so the store may hold some of these steps
    status: Status | None = None
    ended: int | None = None
    # Under the supervisor: the job, and what its later attempts know this run by.
    state_dir: str | None = None
    job: str | None = None
    attempt: int = 0
    slot: str | None = None
    policy: str | None = None  # "check" or "off", if the worker was told so and its supervisor perhaps not


@dataclass
class _Entry:
    name: str
    points: int
    unsaved: str | None  # the batch itself, until the disk takes it


def now() -> int:
    return int(time.time() * 1000)


def job_home(state_dir: Path) -> Path:
    return state_dir / "mlflow-spool"


def user_home() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state) / "monai-ddp" / "mlflow-spool"


def is_temporary(folder: Path) -> bool:
    """Whether this spool is that of a job with no state folder, where no later training will look."""
    state_dir = folder.parent.parent
    return folder.parent == job_home(state_dir) and state_dir.parent == Path(tempfile.gettempdir())


def find_spools(homes: Iterable[Path]) -> list[tuple[Path, Header]]:
    """The spools in these folders, oldest first, whether or not their writers are alive."""
    folders: set[Path] = set()
    for home in homes:
        with suppress(OSError):
            folders.update(home.iterdir())
    found = []
    for folder in sorted(folders, key=lambda folder: folder.name):
        try:
            found.append((folder, _read_header(folder)))
        except OSError:
            continue  # being made or removed, or another user's
        except (ValueError, TypeError, KeyError) as error:
            logger.warning("The MLflow spool %s cannot be read and is left as it is: %s", folder, error)
    return found


def _read_header(folder: Path) -> Header:
    content = json.loads((folder / _HEADER).read_bytes())
    if content["format"] > FORMAT:
        raise UsageError(f"it has format {content['format']}, and this version reads {FORMAT}. Upgrade monai-ddp-ext.")
    return Header(**content["run"])


def _lock(folder: Path, timeout: float = 0) -> Any:
    lock = FileLock(folder / "lock", thread_local=False)
    lock.acquire(timeout=timeout)
    return lock


class Spool:
    """A queue of batches. It lies in the first of `homes` that can be written, and in memory while none can."""

    def __init__(self, header: Header, homes: Sequence[Path] = ()) -> None:
        self.header = header
        self.folder: Path | None = None
        self.points = 0
        self.held = Batch()  # replaced and never changed, so that any thread can read it
        self._saved_held = self.held
        self._name = f"{time.time_ns():020}-{header.token}"
        self._homes = homes
        self._entries: deque[_Entry] = deque()
        self._unsaved: deque[_Entry] = deque()
        self._added = 0
        self._saved_header: Header | None = None
        self._owner: Any = None
        self._guard = threading.RLock()

    @classmethod
    def take_over(cls, folder: Path, timeout: float = 0) -> "Spool | None":
        """Own the spool that another writer left. None if that writer is alive, or the spool has gone."""
        try:
            owner = _lock(folder, timeout)
        except TimeoutError:
            return None
        try:
            spool = cls(_read_header(folder))
            spool._read_entries(folder)
        except FileNotFoundError:
            owner.release()
            shutil.rmtree(folder, ignore_errors=True)  # locking made the folder again
            return None
        except Exception:
            owner.release()
            raise
        spool.folder, spool._name, spool._owner, spool._saved_header = folder, folder.name, owner, spool.header
        return spool

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def saved(self) -> bool:
        """Whether all of it would outlive this process."""
        return not self._unsaved and self._saved_header is self.header and self._saved_held is self.held

    def update(self, **changes: Any) -> None:
        with self._guard:
            self.header = replace(self.header, **changes)
            with suppress(OSError):  # `save` tries again, and its caller reports
                self.save()

    def add(self, batch: Batch) -> None:
        with self._guard:
            self._added += 1
            entry = _Entry(f"{self._added:010}-{len(batch.points)}{_BATCH}", len(batch.points), json.dumps(vars(batch)))
            self._entries.append(entry)
            self._unsaved.append(entry)
            self.points += entry.points

    def hold(self, batch: Batch) -> None:
        """Keep all but the batch's points, until `unhold`."""
        held = self.held
        datasets = held.datasets + [dataset for dataset in batch.datasets if dataset not in held.datasets]
        artifacts = list(dict.fromkeys(held.artifacts + batch.artifacts))
        self._replace_held(Batch([], held.params | batch.params, held.tags | batch.tags, datasets, artifacts))

    def unhold(self, batch: Batch) -> None:
        held = self.held
        params = {key: value for key, value in held.params.items() if key not in batch.params}
        tags = {key: value for key, value in held.tags.items() if key not in batch.tags}
        datasets = [dataset for dataset in held.datasets if dataset not in batch.datasets]
        artifacts = [path for path in held.artifacts if path not in batch.artifacts]
        self._replace_held(Batch([], params, tags, datasets, artifacts))

    def save(self) -> None:
        """Put on disk what is only in memory. Raises OSError if no home takes it."""
        with self._guard:
            if self.saved:
                return
            failure = OSError("the spool has no folder")
            if self.folder:
                try:
                    return self._write(self.folder)
                except OSError as error:
                    failure = error
            for home in self._homes:
                if home / self._name != self.folder:
                    try:
                        return self._move(home)
                    except OSError as error:
                        failure = error
            raise failure

    def move(self, home: Path) -> None:
        with self._guard:
            self._move(home)

    def head(self, points: int, on_unreadable: Callable[[Path, str], None] | None = None) -> tuple[int, Batch]:
        """The oldest batches as one, of about this many points, and how many batches that is.

        A file that is no batch raises its error, unless `on_unreadable` takes it, with the reason.
        """
        merged, count = Batch(), 0
        with self._guard:
            for entry in self._entries:
                if count and len(merged.points) + entry.points > points:
                    break
                count += 1
                try:
                    merged.extend(_parse(entry.unsaved or self._path(entry).read_bytes()))
                except (FileNotFoundError, ValueError, TypeError) as error:
                    # Batches are not synced, so a power cut can leave one empty.
                    if on_unreadable is None:
                        raise
                    on_unreadable(self._path(entry), f"its {entry.points} points are unreadable: {error}")
        return count, merged

    def drop(self, count: int) -> None:
        """Forget the oldest batches, now that they are delivered."""
        with self._guard:
            for _ in range(count):
                entry = self._entries[0]
                if entry.unsaved is None:
                    if entry.name != _HELD or not self.held:  # or `hold` has just written a new one
                        self._path(entry).unlink(missing_ok=True)
                else:
                    self._unsaved.popleft()
                self._entries.popleft()
                self.points -= entry.points

    def release(self) -> None:
        """Leave the folder to the next owner."""
        with self._guard:
            if self._owner:
                self._owner.release()
            self._owner, self._homes = None, ()

    def remove(self) -> None:
        with self._guard:
            if self.folder:
                _discard(self.folder, self._owner)
            self.folder, self._owner, self._homes, self._saved_header = None, None, (), self.header

    def _read_entries(self, folder: Path) -> None:
        for path in sorted(folder.glob(f"[!.]*{_BATCH}")):
            if path.name == _HELD:
                with suppress(FileNotFoundError, ValueError, TypeError):  # `head` then finds it unreadable
                    self.held = self._saved_held = _parse(path.read_bytes())
                    continue
            points = path.stem.partition("-")[2]
            self._entries.append(_Entry(path.name, int(points) if points.isdecimal() else 0, None))
        self.points = sum(entry.points for entry in self._entries)

    def _replace_held(self, held: Batch) -> None:
        with self._guard:
            if held != self.held:
                self.held = held
                with suppress(OSError):  # `save` tries again, and its caller reports
                    self.save()

    def _path(self, entry: _Entry) -> Path:
        assert self.folder
        return self.folder / entry.name

    def _write(self, folder: Path) -> None:
        while self._unsaved:
            _write_batch(folder, self._unsaved[0])
            self._unsaved.popleft().unsaved = None
        if self._saved_held is not self.held:
            self._write_held(folder)
            self._saved_held = self.held
        if self._saved_header is not self.header:
            self._write_header(folder)

    def _write_held(self, folder: Path) -> None:
        if self.held:
            _write_batch(folder, _Entry(_HELD, 0, json.dumps(vars(self.held))))
        else:
            (folder / _HELD).unlink(missing_ok=True)

    def _write_header(self, folder: Path) -> None:
        write_json(folder / _HEADER, {"format": FORMAT, "run": asdict(self.header)})
        self._saved_header = self.header

    def _move(self, home: Path) -> None:
        """Write the whole spool into `home`. The header goes last: until then nobody sees a spool there."""
        folder, owner = home / self._name, None
        try:
            home.mkdir(parents=True, exist_ok=True)
            folder.mkdir(mode=0o700)  # a database URI may hold a password
            owner = _lock(folder)
            for entry in self._entries:
                if entry.unsaved is not None:
                    _write_batch(folder, entry)
                elif self._path(entry).exists():
                    shutil.copyfile(self._path(entry), folder / entry.name)
            if self.held:
                self._write_held(folder)
            self._write_header(folder)
        except (OSError, NotImplementedError) as error:  # the second: a file system without locks
            _discard(folder, owner)
            raise OSError(f"{home}: {error}") from error
        if self.folder:
            _discard(self.folder, self._owner)
        self.folder, self._owner, self._saved_held = folder, owner, self.held
        while self._unsaved:
            self._unsaved.popleft().unsaved = None


def _parse(text: str | bytes) -> Batch:
    batch = Batch()
    batch.extend(Batch(**json.loads(text)))  # which checks the shape of each field
    return batch


def _write_batch(folder: Path, entry: _Entry) -> None:
    assert entry.unsaved is not None
    partial = folder / f"batch{PARTIAL_SUFFIX}"
    partial.write_text(entry.unsaved, encoding="ascii")
    partial.replace(folder / entry.name)


def _discard(folder: Path, owner: Any) -> None:
    with suppress(OSError):
        (folder / _HEADER).unlink()
    if owner:
        owner.release()
    shutil.rmtree(folder, ignore_errors=True)
    if folder.parent != user_home():  # which other trainings may be about to use
        with suppress(OSError):
            folder.parent.rmdir()
