"""Move one spool into its MLflow store, each point once.

A batch leaves the spool only after the store has taken it. So after a failure or a kill the store may hold some of
what the spool still does, and the next delivery first reads what is there.

Only an outage of the whole store stops a delivery. An item that the store refuses is set aside, and one that fails
for any other reason is held in the spool and tried again, while later points go on.
"""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from monai_ddp_ext.tracking.writer import failures, set_aside
from monai_ddp_ext.tracking.writer.client import connect, delivering
from monai_ddp_ext.tracking.writer.failures import ItemsWaiting, brief, error_code
from monai_ddp_ext.tracking.writer.items import Item, items_of, send
from monai_ddp_ext.tracking.writer.opening import find_run, open_run
from monai_ddp_ext.tracking.writer.set_aside import SetAside, item_name
from monai_ddp_ext.tracking.writer.spool import Batch, Point, Spool
from monai_ddp_ext.tracking.writer.store import remove_cut_params, usable_uri

logger = logging.getLogger(__name__)

BATCH_POINTS = 1000  # the most that MLflow takes in one request
ITEM_PAUSE = 30.0  # between tries of a held item, until the run ends


class Delivery:
    """Delivers `spool`.

    Args:
        doubt: an earlier delivery of it may have been cut short.
        policy: the job's for stores.
        uri: the spool's store, with other credentials.
        uploads: if false, artifacts stay in the spool.
    """

    def __init__(
        self, spool: Spool, doubt: bool = False, policy: str | None = None, uri: str | None = None, uploads: bool = True
    ) -> None:
        self.spool = spool
        self.run: Any = None
        self.busy_since: float | None = None  # when the store last answered, while we wait for it
        self.aside = SetAside(spool)
        self._policy, self._uri, self._uploads = policy, uri or spool.header.uri, uploads
        self._client: Any = None
        self._doubt = doubt
        self._history: dict[str, dict[int, list[int]]] = {}
        self._failed: dict[str, tuple[float, str]] = {}  # held items: when each last failed, and why
        self._tagged = 0  # how many of the items set aside the run's tag names

    @property
    def is_idle(self) -> bool:
        """Whether the store has been offered everything."""
        if self.run is None or len(self.spool) or self._tagged != len(self.aside.reasons):
            return False
        return all(item.name in self._failed for item in items_of(self.spool.held))

    def deliver(self) -> bool:
        """Deliver all that waits, and say whether that ended the run.

        Raises what the store raises, and `ItemsWaiting` if the run has ended while items are still held.
        """
        self.busy_since = time.monotonic()
        try:
            with delivering():
                return self._deliver()
        except Exception:
            self._doubt = True
            self._history.clear()
            self._client = None
            raise
        finally:
            self.busy_since = None

    def _deliver(self) -> bool:
        header = self.spool.header  # read first: an end that it shows comes after every batch
        only_items_left = bool(self.spool.held) and not len(self.spool)
        if self._client is None:
            # A kill or a full disk can leave a file store with half a file.
            self._client = connect(usable_uri(self._uri, self._doubt, self._policy))
            is_empty = not (len(self.spool) or self.spool.held)
            if header.status and header.run_id and is_empty and find_run(self._client, header.run_id) is None:
                return True  # only the end is left, of a run that has been deleted
            self.run = open_run(self._client, self.spool, header, self._doubt, self.aside)
            self.busy_since = time.monotonic()
        run_id = self.run.info.run_id
        while len(self.spool):
            count, batch = self.spool.head(BATCH_POINTS, self._set_batch_aside)
            self._send_points(run_id, batch.points)
            self.spool.hold(batch)
            self.spool.drop(count)
            self.busy_since = time.monotonic()
            if len(self.spool):
                self._send_held(run_id, ITEM_PAUSE)
        self._send_held(run_id, 0 if header.status else ITEM_PAUSE)
        if self._doubt and not header.continued:
            self._history.clear()
        self._doubt = False
        if header.status is None:
            return False
        end = partial(self._client.set_terminated, run_id, header.status, header.ended)
        # The end goes ahead of held items. Sent again, it could replace that of a later attempt.
        has_ended = only_items_left and self.run.info.status != "RUNNING"
        if not has_ended and (error := _refusal(end)):
            self.aside.add(item_name("status", header.status), brief(error), Batch())
        if first := next(items_of(self.spool.held), None):
            raise ItemsWaiting(self._failed[first.name][1] if first.name in self._failed else "it was not tried")
        return True

    def _set_batch_aside(self, file: Path, reason: str) -> None:
        self.aside.add(item_name("spool file", file.name), reason, Batch(), file if file.exists() else None)

    def _send_held(self, run_id: str, pause: float) -> None:
        """An item that failed less than `pause` seconds ago is not tried."""
        due = [
            item
            for item in items_of(self.spool.held)
            if (self._uploads or not item.content.artifacts)
            and (item.name not in self._failed or time.monotonic() - self._failed[item.name][0] >= pause)
        ]
        params = Batch(params={key: value for item in due for key, value in item.content.params.items()})
        if len(params.params) > 1 and not _failure(partial(send, self._client, run_id, params)):
            self.spool.unhold(params)
            due = [item for item in due if not item.content.params]
        for item in due:
            if self._send_item(run_id, item):
                self.spool.unhold(item.content)
                self._failed.pop(item.name, None)
        if self._tagged != len(self.aside.reasons):
            tags = {set_aside.TAG: self.aside.tag(self.run.data.tags.get(set_aside.TAG, ""))}
            _refusal(partial(send, self._client, run_id, Batch(tags=tags)))
            self._tagged = len(self.aside.reasons)

    def _send_item(self, run_id: str, item: Item) -> bool:
        """Whether the item is delivered or set aside. Raises if the whole store fails."""
        file = next(map(Path, item.content.artifacts), None)
        is_refusal = failures.is_artifact_refusal if file else failures.is_refusal
        if (error := self._offer(run_id, item)) is None:
            return True
        is_outage = not (file or is_refusal(error)) and failures.is_outage(error)
        if is_outage or find_run(self._client, run_id) is None:  # which raises if the store is down
            raise error
        # A server on PostgreSQL answers a NUL with an error that gives no reason.
        is_nul = item.has_nul and failures.is_server_error(error)
        if is_refusal(error) or is_nul:
            if self._doubt and not self.spool.header.continued:
                remove_cut_params(self._uri, run_id, item.content.params)
            # Once more, now that the store has answered: it may have been away for the first try.
            if (error := self._offer(run_id, item)) is None:
                return True
            if is_refusal(error) or (is_nul and failures.is_server_error(error)):
                copied = file if file and os.access(file, os.R_OK) and file.is_file() else None
                with suppress(OSError):  # With no room to set it aside, it stays in the spool.
                    self.aside.add(item.name, brief(error), item.content, copied)
                    return True
        if item.name not in self._failed and self.spool.header.status is None:
            logger.warning("MLflow has not taken the %s (%s). It is tried again later.", item.name, brief(error))
        self._failed[item.name] = time.monotonic(), brief(error)
        return False

    def _offer(self, run_id: str, item: Item) -> Exception | None:
        if item.content.artifacts:
            self.busy_since = None  # an upload takes as long as it takes
        error = _failure(partial(send, self._client, run_id, item.content))
        self.busy_since = time.monotonic()
        return error

    def _send_points(self, run_id: str, points: Sequence[Point]) -> None:
        from mlflow.entities import Metric

        def log(chosen: Iterable[Point]) -> None:
            if metrics := [Metric(*point[:4]) for point in chosen if not self._stored(run_id, point)]:
                self._client.log_batch(run_id, metrics, synchronous=True)

        groups: dict[str, list[Point]] = defaultdict(list)
        reasons = dict(self.aside.reasons)
        for point in points:
            name = item_name("metric", point.key)
            if not -(2**63) <= point.step < 2**63:
                reasons[name := item_name("points of metric", point.key)] = "their steps do not fit in 64 bits"
            groups[name].append(point)
        offered = {name: own for name, own in groups.items() if name not in reasons}
        if _refusal(partial(log, [point for own in offered.values() for point in own])):
            # One key must not cost the others their points. A file store has taken those before it.
            self._doubt = True
            self._history.clear()
            for name, own in offered.items():
                if error := _refusal(partial(log, own)):
                    reasons[name] = brief(error)
                self.busy_since = time.monotonic()
        for name in groups.keys() & reasons.keys():
            self.aside.add(name, reasons[name], Batch(groups[name]))

    def _stored(self, run_id: str, point: Point) -> bool:
        """Whether the store has this very point, or, in a continued run, the one that it repeats."""
        continued = self.spool.header.continued
        if not (self._doubt or continued):
            return False
        if point.key not in self._history:
            steps = defaultdict(list)
            try:
                metrics = self._client.get_metric_history(run_id, point.key)
            except Exception as error:
                if error_code(error) != "RESOURCE_DOES_NOT_EXIST":
                    raise
                metrics = []
            for metric in metrics:
                steps[metric.step].append(metric.timestamp)
            self._history[point.key] = steps
        times = self._history[point.key].get(point.step, ())
        return point.timestamp in times or (continued and len(times) > point.repeat)


def _failure(request: Callable[[], object]) -> Exception | None:
    try:
        request()
    except Exception as error:
        return error
    return None


def _refusal(request: Callable[[], object]) -> Exception | None:
    """The request's error, if that would only repeat. Any other is raised."""
    if (error := _failure(request)) and not failures.is_refusal(error):
        raise error
    return error
