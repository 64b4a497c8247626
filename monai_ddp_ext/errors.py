"""Exception types. Each message names the cause and the remedy."""

from collections.abc import Mapping
from typing import Any


class DDPExtError(Exception):
    """Base of our errors. The command line prints these without a traceback.

    Example::

        try:
            repair_store("mlruns")
        except DDPExtError as failure:
            sys.exit(str(failure))
    """


class UsageError(DDPExtError, ValueError):
    """A setting, path or request that cannot be carried out as given. Commands exit with 2.

    Example::

        check_store("no/such/folder")  # UsageError: no/such/folder does not exist. Give the path ...
    """


class TrainingFailed(DDPExtError, RuntimeError):
    """A supervised job did not finish. `report` is the content of its `report.json`.

    Args:
        message: the cause, the evidence and the remedy.
        report: the job's report, if it has one.

    Example::

        try:
            algo.train()
        except TrainingFailed as failure:
            print(failure.report["cause"], failure.report["remedy"])
    """

    def __init__(self, message: str, report: Mapping[str, Any] | None = None) -> None:
        super().__init__(message)
        self.report = dict(report or {})


def stream_refusal(name: str) -> UsageError:
    return UsageError(
        f"{name} is a stream, so its cases cannot be divided among workers. Train on one worker, or give each rank "
        "its own data with monai.data.partition_dataset."
    )
