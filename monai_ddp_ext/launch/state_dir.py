"""Our files in a job's state folder, which is not ours alone."""

import logging
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from monai_ddp_ext.atomic import write_json
from monai_ddp_ext.diagnose.report import Report
from monai_ddp_ext.errors import UsageError

logger = logging.getLogger(__name__)

_RESERVED_BYTES = 2**18


def scratch_folder(state_dir: Path) -> Path:
    """For files that last as long as a job."""
    return state_dir / "supervisor"


class StateDir:
    def __init__(self, path: Path | str | None) -> None:
        self._is_temporary = path is None
        try:
            self.path = Path(path or tempfile.mkdtemp(prefix="monai-ddp-")).expanduser().absolute()
            self._own, self._report = scratch_folder(self.path), self.path / "report.json"
            self._own.mkdir(parents=True, exist_ok=True)
            # Should this job be killed outright, an earlier one's report must not pass for its own.
            with suppress(FileNotFoundError):
                self._report.replace(self._own / "previous_report.json")
        except OSError as failure:
            raise UsageError(f"The state folder cannot be used: {failure}. Choose another, or free space.") from None
        self._reserve = self._own / "space_for_report"

    def reserve_space(self) -> None:
        """So that the report can be written after the job has filled the disk."""
        with suppress(OSError):
            self._reserve.write_bytes(os.urandom(_RESERVED_BYTES))  # zeros might be compressed to nothing

    def write(self, report: Report) -> Path | None:
        """Returns where the report is, if anywhere."""
        if self._is_temporary and report.status != "failed":
            return None
        try:
            self._reserve.unlink(missing_ok=True)
            self.path.mkdir(parents=True, exist_ok=True)
            write_json(self._report, report.to_dict())
        except OSError as failure:
            logger.warning("%s could not be written: %s", self._report, failure)
            return None
        return self._report

    def tidy(self) -> None:
        with suppress(OSError):
            self._reserve.unlink(missing_ok=True)
            self._own.rmdir()
            if self._is_temporary:
                self.path.rmdir()
