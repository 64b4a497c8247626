"""The buffered writer: logging appends to a queue, one thread spools it, and another delivers the spool.

There are two threads because a delivery can hang on a locked database or a dead server, and spooling must go on.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from monai_ddp_ext import notices
from monai_ddp_ext.redaction import without_secrets
from monai_ddp_ext.tracking.filestore.findings import counted
from monai_ddp_ext.tracking.writer import spool as spools
from monai_ddp_ext.tracking.writer.failures import ItemsWaiting, RunBlocked, brief
from monai_ddp_ext.tracking.writer.items import items_of
from monai_ddp_ext.tracking.writer.leftovers import deliver_leftover, deliver_leftovers
from monai_ddp_ext.tracking.writer.spool import Batch, Header, Spool, Status, find_spools, now
from monai_ddp_ext.tracking.writer.upload import ITEM_PAUSE, Delivery

logger = logging.getLogger(__name__)

INTERVAL = 0.5
RETRY_LIMIT = 5.0  # the longest pause between tries of a store that fails
GRACE = 10.0  # how long the end of a training waits for a failing store
STALL = 30.0  # a store that is silent for this long counts as failing
LOST_TAG = "monai_ddp.lost_points"

Entry = Callable[[Batch], None]


class Writer:
    """Writes one run. No method raises when the store or the disk fails."""

    def __init__(self, header: Header, homes: Sequence[Path], lost: int = 0) -> None:
        self.lost = lost  # points that found the spool full
        self._homes = homes
        self._spool = Spool(header, homes)
        self._delivery = Delivery(self._spool)
        self._queue: deque[Entry] = deque()
        self._spooling = threading.RLock()
        self._wake = threading.Event()
        self._closed = threading.Event()
        self._reached = threading.Event()
        self._done = False
        self._store_fails = False
        self._disk_fails = False
        self._graced = False
        self._told_end = False
        self._why_items_wait = ""
        self._earlier_since: float | None = None
        self._handed_over = False
        self._lost_told = lost
        self._earlier = [
            folder for folder, found in find_spools(homes) if found.token == header.token and _same_store(found, header)
        ]
        self._save()
        self._threads = [
            threading.Thread(target=target, name=f"mlflow-{name}", daemon=True)
            for name, target in (("spool", self._keep_spooling), ("deliver", self._keep_delivering))
        ]
        self._sweeper = threading.Thread(target=self._sweep, name="mlflow-leftovers", daemon=True)
        for thread in (*self._threads, self._sweeper):
            thread.start()

    @property
    def header(self) -> Header:
        return self._spool.header

    def put(self, entry: Entry) -> None:
        """Queue a function that adds to the next batch. It is called off the training thread."""
        self._queue.append(entry)

    def secure(self) -> None:
        """Write the queue to the spool, where it survives SIGKILL. Does not wait for the store."""
        with self._spooling:
            batch = Batch()
            for _ in range(len(self._queue)):
                try:
                    self._queue.popleft()(batch)
                except Exception as error:  # a value on a GPU that has just failed
                    logger.warning("A value for MLflow could not be read: %s", brief(error))
            self._limit(batch)
            if batch:
                self._spool.add(batch)
            self._save()
        if batch and not self._store_fails:
            self._wake.set()

    def run(self) -> Any:
        """MLflow's `Run`, or None while the store has never answered."""
        self._wait(lambda: self._delivery.run is not None)
        return self._delivery.run

    def flush(self) -> None:
        """Wait until the store has everything so far, or has plainly failed."""
        self.secure()
        self._wait(lambda: self._delivery.is_idle)

    def close(self, status: Status | None, wait: bool = True) -> None:
        """End the run with `status`; None leaves it open for its next owner. A failing store is still retried."""
        if not self._closed.is_set():
            with self._spooling:
                self.secure()
                if last := self._tell_lost(Batch()):
                    self._spool.add(last)
                self._spool.update(status=status, ended=now() if status else None)
                self._closed.set()
            self._wake.set()
        self._graced = False
        if not wait:
            return
        self._wait(lambda: self._done)
        self._told_end, told = True, self._told_end
        if told:
            return
        if self._reached.is_set():
            self._sweeper.join(GRACE)
        self._report_end()

    @property
    def done(self) -> bool:
        return self._done

    def hand_over(self) -> None:
        """Make a closed writer stop retrying and free its spool, for a writer that continues the run."""
        self._handed_over = True
        self._wake.set()

    def _report_end(self) -> None:
        name, spool, aside = self.header.name, self._spool, self._delivery.aside
        if not self._done and spool.saved:
            waiting = [counted(spool.points, "point")] * bool(spool.points) + [
                item.name for item in items_of(spool.held)
            ]
            logger.warning(
                "MLflow run '%s' is not complete yet: it lacks %s%s. That waits in %s, and the next training that logs "
                "to this store delivers it.",
                *(name, _some(waiting or ["its end"]), self._why_items_wait, spool.folder),
            )
        elif not self._done:
            logger.warning(
                "MLflow run '%s' is not complete, and no disk has room for the spool. Up to %d points are lost if "
                "this process ends now.",
                *(name, spool.points),
            )
        if self.lost:
            logger.warning("MLflow run '%s' lacks %d points that could not be kept.", name, self.lost)
        if aside.reasons:  # Each has been logged. This is for a supervised job's closing lines.
            notices.send(warning=f"MLflow did not take the {_some(list(aside.reasons))}. See {aside.folder}.")

    def _wait(self, ready: Callable[[], bool]) -> None:
        """Wait for `ready`. If the store fails, give up after `GRACE`, and do not wait again during that outage."""
        waiting, since = self._spool.points, time.monotonic()
        while not ready() and not self._done and not self._graced:
            self._notice_stall()
            if not self._store_fails or waiting != self._spool.points:
                waiting, since = self._spool.points, time.monotonic()
            elif time.monotonic() - since >= GRACE:
                self._graced = True
            self._wake.set()
            time.sleep(0.25 if self._store_fails else 0.005)

    def _notice_stall(self) -> None:
        """MLflow can take minutes to give up on a database."""
        since = self._earlier_since or self._delivery.busy_since
        if since and time.monotonic() - since > STALL:
            self._on_failure(TimeoutError(f"no answer in {STALL:.0f} s"))

    def _limit(self, batch: Batch) -> None:
        room = max(spools.MAX_POINTS - self._spool.points, 0)
        if len(batch.points) > room:
            if not self.lost:
                logger.warning("The MLflow spool is full at %d points. Newer ones are lost.", spools.MAX_POINTS)
            self.lost += len(batch.points) - room
            del batch.points[room:]
        # Log the count only when there is room again, and at the end: a batch for each count would grow the spool.
        if room:
            self._tell_lost(batch)

    def _tell_lost(self, batch: Batch) -> Batch:
        if self.lost != self._lost_told:
            batch.tags[LOST_TAG] = str(self.lost)
            self._lost_told = self.lost
        return batch

    def _save(self) -> None:
        try:
            self._spool.save()
            self._disk_fails = False
        except OSError as error:
            if not (self._disk_fails or self._store_fails):
                logger.warning("MLflow points cannot be spooled (%s). They are kept in memory.", brief(error))
            self._disk_fails = True

    def _keep_spooling(self) -> None:
        while not self._closed.wait(INTERVAL):
            self._notice_stall()
            with self._spooling:
                if not self._closed.is_set():
                    self.secure()

    def _keep_delivering(self) -> None:
        pause = INTERVAL
        while True:
            self._wake.clear()
            closed = self._closed.is_set()
            try:
                self._deliver_earlier()
                ended = self._delivery.deliver()
            except Exception as error:
                self._on_failure(error)
                if isinstance(error, RunBlocked | ItemsWaiting):  # The store itself answers.
                    self._reached.set()
                if closed:
                    self._save()
                if closed and self._handed_over:
                    break
                pause = min(pause * 2, RETRY_LIMIT)
                self._wake.wait(pause)
                continue
            if self._store_fails:
                logger.info("MLflow takes points again, and has all that waited.")
            self._store_fails = self._graced = False
            self._reached.set()
            pause = INTERVAL
            if ended:
                self._spool.remove()
            if ended or closed:
                break
            self._wake.wait(ITEM_PAUSE if self._spool.held else None)
        self._spool.release()
        self._done = True
        self._reached.set()

    def _deliver_earlier(self) -> None:
        """Deliver this run's earlier spools first, since our points are deduplicated against theirs."""
        while self._earlier:
            self._earlier_since = time.monotonic()
            earlier = deliver_leftover(self._earlier[0], None, GRACE, uri=self.header.uri, heir=self._spool)
            if earlier and earlier.run_id:
                self._spool.update(run_id=earlier.run_id)
            del self._earlier[0]
        self._earlier_since = None

    def _on_failure(self, error: Exception) -> None:
        self._why_items_wait = f" ({error})" if isinstance(error, ItemsWaiting) else ""
        if not (self._store_fails or self._disk_fails or self._why_items_wait):
            logger.warning(
                "MLflow at %s takes no points (%s). Training goes on; they wait in %s and are delivered later.",
                *(without_secrets(self.header.uri), brief(error), self._spool.folder),
            )
        self._store_fails = True

    def _sweep(self) -> None:
        """Once the store answers, deliver what dead trainings left for it, and close their runs as KILLED."""
        self._reached.wait()
        ours = self.header
        spools = [(folder, header) for folder, header in find_spools(self._homes) if _is_left_to(ours, header)]
        stuck: dict[str, list[str]] = {}
        # With our URI, since the password in theirs may have been wrong, or have changed.
        for folder, header, error in deliver_leftovers(spools, "KILLED", uri=ours.uri):
            if error:
                stuck.setdefault(brief(error), []).append(f"'{header.name}' in {folder}")
            else:
                logger.info("Closed the earlier MLflow run '%s' as %s.", header.name, header.status)
        for reason, runs in stuck.items():
            logger.warning(
                "MLflow has still not taken all of the earlier run %s (%s). Each training tries again; delete that "
                "folder to give it up.",
                *(_some(runs), reason),
            )


def _same_store(one: Header, other: Header) -> bool:
    return without_secrets(one.uri) == without_secrets(other.uri)


def _is_left_to(ours: Header, other: Header) -> bool:
    if not _same_store(ours, other) or other.token == ours.token:
        return False
    # While a job lives, its open runs are for its next attempt or its supervisor.
    return not (other.job and not other.status and (other.state_dir != ours.state_dir or other.job == ours.job))


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
