"""End the MLflow runs of a supervised job, which its workers could not or must not do."""

import logging
import os
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from monai_ddp_ext.tracking.writer.spool import Spool, Status, find_spools, job_home, user_home
from monai_ddp_ext.tracking.writer.upload import brief, deliver_leftover, end_spool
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
        if folders := _mark_ends(Path(state_dir).absolute(), status, sparing):
            thread = threading.Thread(target=_deliver, args=(folders, policy), name="mlflow-closing", daemon=True)
            thread.start()
            thread.join(TIME_LIMIT)
            if thread.is_alive():
                _report(folders[-1], f"no answer in {TIME_LIMIT:.0f} s")
    except Exception as error:
        logger.warning("The MLflow runs in %s could not be closed: %s", state_dir, brief(error))


def forget_runs(state_dir: Path, policy: str = "repair") -> None:
    """Close as KILLED what an earlier job left open, so that the next training starts a run of its own."""
    close_runs(state_dir, "KILLED", policy, os.environ.get(JOB_MARK))


def _mark_ends(state_dir: Path, status: Status, sparing: str | None) -> list[Path]:
    """Write each end into its spool before any delivery, so that it holds however late that comes."""
    spools = [
        (folder, header)
        for folder, header in find_spools([job_home(state_dir), user_home()])
        if (folder.parent == job_home(state_dir) or header.state_dir == str(state_dir))
        and not (sparing and header.job == sparing)
    ]
    folders, timeout = [], _LOCK_TIMEOUT
    for folder, header in spools:
        if (spool := Spool.take_over(folder, timeout)) is None:
            timeout = 0
            continue
        # A run that the last attempt did not continue died with its own attempt.
        last = spools[-1][1]
        end_spool(spool, status if (header.job, header.attempt) == (last.job, last.attempt) else "KILLED")
        if folder.parent.parent.parent == Path(tempfile.gettempdir()):  # no later training will look there
            with suppress(OSError):
                spool.move(user_home())
        spool.release()
        folders.append(spool.folder or folder)
    return folders


def _deliver(folders: list[Path], policy: str) -> None:
    unreachable = set()
    for folder, header in find_spools({folder.parent for folder in folders}):
        # A run's spools go in order, so none follows one that failed.
        if folder in folders and header.uri not in unreachable:
            try:
                deliver_leftover(folder, None, policy=header.policy or policy)
            except Exception as error:
                unreachable.add(header.uri)
                _report(folder, brief(error))


def _report(folder: Path, reason: str) -> None:
    logger.warning(
        "MLflow has not taken the end of this training (%s). It is kept in %s, and the next training that logs "
        "to this store delivers it.",
        reason,
        folder.parent,
    )
