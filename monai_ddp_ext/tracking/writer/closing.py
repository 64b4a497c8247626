"""End the MLflow runs of a supervised job, which its workers could not or must not do."""

import logging
import os
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from monai_ddp_ext.tracking.writer.failures import ItemsWaiting, brief
from monai_ddp_ext.tracking.writer.leftovers import deliver_leftovers, end_spool
from monai_ddp_ext.tracking.writer.spool import Header, Spool, Status, find_spools, is_temporary, job_home, user_home
from monai_ddp_ext.variables import JOB_MARK

logger = logging.getLogger(__name__)

TIME_LIMIT = 30.0
# A loader process that outlives its worker for a moment can still hold the worker's lock.
_LOCK_TIMEOUT = 6.0


def close_runs(state_dir: Path, status: Status, policy: str = "repair", sparing: str | None = None) -> None:
    """Deliver what the job's workers left in the spool, and end their open runs with `status`.

    Never raises, and returns within `TIME_LIMIT`. What the store does not take stays for the next training.
    `policy` is the job's for stores. The runs of the job with the mark `sparing` stay open.
    """
    try:
        stores = defaultdict(list)
        for folder, header in _mark_ends(Path(state_dir).absolute(), status, sparing):
            stores[header.uri].append((folder, header))
        # A thread for each store, since one that is down can take minutes to say so.
        threads = [
            threading.Thread(target=_deliver, args=(spools, policy), name="mlflow-closing", daemon=True)
            for spools in stores.values()
        ]
        deadline = time.monotonic() + TIME_LIMIT
        for thread in threads:
            thread.start()
        for thread, spools in zip(threads, stores.values(), strict=True):
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                _report(spools[-1][0], "the end of this training", f"no answer in {TIME_LIMIT:.0f} s")
    except Exception as error:
        logger.warning("The MLflow runs in %s could not be closed: %s", state_dir, brief(error))


def forget_runs(state_dir: Path, policy: str = "repair") -> None:
    """Close as KILLED what an earlier job left open, so that the next training starts a run of its own."""
    close_runs(state_dir, "KILLED", policy, os.environ.get(JOB_MARK))


def _mark_ends(state_dir: Path, status: Status, sparing: str | None) -> list[tuple[Path, Header]]:
    """Write each end into its spool before any delivery, so that it holds however late that comes."""
    spools = [
        (folder, header)
        for folder, header in find_spools([job_home(state_dir), user_home()])
        if (folder.parent == job_home(state_dir) or header.state_dir == str(state_dir))
        and not (sparing and header.job == sparing)
    ]
    ended, timeout = [], _LOCK_TIMEOUT
    for folder, header in spools:
        try:
            spool = Spool.take_over(folder, timeout)
        except OSError as error:
            _report(folder, f"the end of run '{header.name}'", brief(error))
            continue
        if spool is None:
            timeout = 0
            continue
        # A run that the last attempt did not continue died with its own attempt.
        last = spools[-1][1]
        end_spool(spool, status if (header.job, header.attempt) == (last.job, last.attempt) else "KILLED")
        if is_temporary(folder):
            with suppress(OSError):
                spool.move(user_home())
        spool.release()
        ended.append((spool.folder or folder, header))
    return ended


def _deliver(spools: list[tuple[Path, Header]], policy: str) -> None:
    for folder, header, error in deliver_leftovers(spools, None, policy):
        if error:
            part = "all" if isinstance(error, ItemsWaiting) else "the end"
            _report(folder, f"{part} of run '{header.name}'", brief(error))


def _report(folder: Path, what: str, reason: str) -> None:
    logger.warning(
        "MLflow has not taken %s (%s). It is kept in %s, and the next training that logs to this store delivers it.",
        *(what, reason, folder.parent),
    )
