"""Move one spool into its MLflow store, each point once.

A batch leaves the spool only after the store has taken it. So after a failure or a kill the store may hold some of
what the spool still does, and the next delivery first reads what is there.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from monai_ddp_ext.tracking.writer.client import connect, delivering, without_password
from monai_ddp_ext.tracking.writer.spool import Batch, Header, Point, Spool, Status
from monai_ddp_ext.tracking.writer.store import add_experiment, usable_uri

logger = logging.getLogger(__name__)

RUN_TAG = "monai_ddp.run"
BATCH_POINTS = 1000  # the most that MLflow takes in one request


class Delivery:
    """Delivers `spool`. `doubt` says that an earlier delivery of it may have been cut short."""

    def __init__(self, spool: Spool, doubt: bool = False, policy: str | None = None) -> None:
        self._policy = policy
        self.spool = spool
        self.run: Any = None
        self.busy_since: float | None = None  # when the store last answered, while we wait for it
        self.refused = 0  # points that the store will never take
        self._client: Any = None
        self._doubt = doubt
        self._history: dict[str, dict[int, list[int]]] = {}
        self._reported: set[str] = set()

    def deliver(self) -> bool:
        """Deliver all that waits, and say whether that ended the run. Raises what the store raises."""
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
        if self._client is None:
            # A kill or a full disk can leave a file store with half a file.
            self._client = connect(usable_uri(header.uri, self._doubt, self._policy))
            if header.status and header.run_id and not len(self.spool) and self._find(header.run_id) is None:
                return True  # only the end is left, of a run that has been deleted
            self._open(header)
        run_id = self.run.info.run_id
        while len(self.spool):
            count, batch = self.spool.head(BATCH_POINTS)
            self._send(run_id, batch)
            self.spool.drop(count)
            self.busy_since = time.monotonic()
        if self._doubt and not header.continued:
            self._history.clear()
        self._doubt = False
        if header.status:
            self._offer("the run's end", partial(self._client.set_terminated, run_id, header.status, header.ended))
        return header.status is not None

    def _open(self, header: Header) -> None:
        run = self._find(header.run_id) if header.run_id else None
        if run is None:
            experiment_id = self._experiment(header)
            if (self._doubt or header.continued) and not header.run_id:
                matches = self._client.search_runs([experiment_id], f"tags.`{RUN_TAG}` = '{header.token}'")
                run = next(iter(matches), None)
            if run is None:
                if header.run_id:
                    logger.warning("MLflow run '%s' was deleted. Logging goes on in a new one.", header.name)
                    self.spool.update(run_id=None)
                tags = {RUN_TAG: header.token}
                run = self._client.create_run(experiment_id, header.started, tags, header.name)
            self.spool.update(run_id=run.info.run_id)
        if run.info.status != "RUNNING" and header.continued and not header.status:
            self._client.update_run(run.info.run_id, status="RUNNING")
        self.run = run
        self.busy_since = time.monotonic()

    def _find(self, run_id: str | None) -> Any:
        try:
            run = self._client.get_run(run_id)
        except Exception as error:
            if _code(error) == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        return run if run.info.lifecycle_stage == "active" else None

    def _experiment(self, header: Header) -> str:
        experiment = self._client.get_experiment_by_name(header.experiment)
        if experiment is None and header.artifact_location is None:
            add_experiment(header.uri, header.experiment)
            experiment = self._client.get_experiment_by_name(header.experiment)
        if experiment is None:
            try:
                return str(self._client.create_experiment(header.experiment, header.artifact_location))
            except Exception:
                # Another training may have made it in the meantime.
                if (experiment := self._client.get_experiment_by_name(header.experiment)) is None:
                    raise
        if experiment.lifecycle_stage != "active":
            raise RuntimeError(f"experiment '{header.experiment}' is deleted; restore it, or choose another name")
        return str(experiment.experiment_id)

    def _send(self, run_id: str, batch: Batch) -> None:
        from mlflow.entities import Dataset, DatasetInput, Param, RunTag

        log = partial(self._client.log_batch, run_id, synchronous=True)
        self._send_points(run_id, batch.points)
        for key, value in batch.tags.items():
            self._offer(f"tag '{key}'", partial(log, tags=[RunTag(key, value)]))
        params = [Param(key, value) for key, value in batch.params.items()]
        if params and _refusal(partial(log, params=params)):
            for param in params:
                self._offer(f"parameter '{param.key}'", partial(log, params=[param]))
        for dataset in batch.datasets:
            inputs = [DatasetInput(Dataset(**dataset))]
            self._offer(f"dataset '{dataset['name']}'", partial(self._client.log_inputs, run_id, inputs))
        for path in dict.fromkeys(batch.artifacts):
            if Path(path).is_file():
                self.busy_since = None  # an upload takes as long as it takes
                self._offer(f"artifact {path}", partial(self._client.log_artifact, run_id, path))
            else:
                logger.warning("The artifact %s has gone, so MLflow does not get it.", path)

    def _send_points(self, run_id: str, points: Sequence[Point]) -> None:
        from mlflow.entities import Metric

        def log(chosen: Iterable[Point]) -> None:
            if metrics := [Metric(*point[:4]) for point in chosen if not self._stored(run_id, point)]:
                self._client.log_batch(run_id, metrics, synchronous=True)

        known = [point for point in points if f"metric '{point.key}'" not in self._reported]
        self.refused += len(points) - len(known)
        if _refusal(partial(log, known)):
            # One key must not cost the others their points. A file store has taken those before it.
            self._doubt = True
            self._history.clear()
            for key in dict.fromkeys(point.key for point in known):
                own = [point for point in known if point.key == key]
                if not self._offer(f"metric '{key}'", partial(log, own)):
                    self.refused += len(own)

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
                if _code(error) != "RESOURCE_DOES_NOT_EXIST":
                    raise
                metrics = []
            for metric in metrics:
                steps[metric.step].append(metric.timestamp)
            self._history[point.key] = steps
        times = self._history[point.key].get(point.step, ())
        return point.timestamp in times or (continued and len(times) > point.repeat)

    def _offer(self, what: str, send: Callable[[], object]) -> bool:
        error = _refusal(send)
        if error and what not in self._reported:
            self._reported.add(what)
            logger.warning("MLflow refuses %s, which is left out: %s", what, brief(error))
        self.busy_since = time.monotonic()
        return error is None


def deliver_leftover(
    folder: Path, status: Status | None, timeout: float = 0, policy: str | None = None
) -> Header | None:
    """Deliver and remove a spool whose writer has gone. `status` ends its run, unless the writer already did.

    Returns its last header, or None if the spool has an owner. A spool that cannot be delivered stays.
    """
    spool = Spool.take_over(folder, timeout)
    if spool is None:
        return None
    try:
        if status:
            end_spool(spool, status)
        delivery = Delivery(spool, doubt=True, policy=policy)
        if len(spool) or spool.header.status:
            delivery.deliver()
        spool.remove()
        return spool.header
    finally:
        spool.release()


def end_spool(spool: Spool, status: Status) -> None:
    """Give an ownerless spool the end that its writer could not, dated at its last sign of life."""
    if spool.header.status is None and spool.folder:
        ended = None
        with suppress(OSError):
            ended = max(int(spool.folder.stat().st_mtime * 1000), spool.header.started)
        spool.update(status=status, ended=ended)


def brief(error: BaseException) -> str:
    """One line from an error. SQLAlchemy's hold the whole statement, and the useful part of urllib3's is last."""
    line = without_password(error).strip().partition("\n")[0] or type(error).__name__
    return line if len(line) <= 300 else f"{line[:150]} ... {line[-150:]}"


def _code(error: Exception) -> str | None:
    return getattr(error, "error_code", None)


def _refusal(send: Callable[[], object]) -> Exception | None:
    """Send, and return the error if it would only repeat. Any other is raised."""
    try:
        send()
    except Exception as error:
        text = str(error)
        # A run deleted under us refuses everything; raising makes the next delivery open a new one.
        deleted = "'active' state" in text or "'active' lifecycle" in text
        # A file store cannot hold both the keys `a` and `a/b`.
        clash = "Is a directory" in text or "Not a directory" in text or "File name too long" in text
        if clash or (_code(error) == "INVALID_PARAMETER_VALUE" and not deleted):
            return error
        raise
    return None
