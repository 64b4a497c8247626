"""What to run, where, and with which timeouts."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monai_ddp_ext.devices import Placement
from monai_ddp_ext.errors import UsageError

SAVE_TIMEOUT = 50.0


@dataclass(frozen=True)
class Job:
    argv: Sequence[str]
    """What follows `python`: `[script, *args]` or `["-m", module, *args]`."""
    placement: Placement
    state_dir: Path | str | None = None
    """Gets `report.json`. Without one, a temporary folder is used, which is kept only if the job fails."""
    max_restarts: int = 0
    hang_timeout: float | str = "auto"
    """Seconds without progress or work after which the job is ended as hung, "auto" or "off"."""
    env: Mapping[str, str] = field(default_factory=dict)
    """Added to the workers' environment."""
    setup: str | None = None
    """"module:function", called in each worker after its device is set and before the script runs."""
    cwd: Path | str | None = None
    torchrun: Sequence[str] = ()
    """More of torchrun's flags, such as those for several nodes or for log files."""
    python: bool = True
    """False runs `argv` as a program of its own."""
    show_spare_gpus: bool = False
    """Leave the GPUs that got no worker visible, as torchrun does."""
    stop_signals: Sequence[str] = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1")
    stop_timeout: float = 10
    """Seconds that workers get to end after a stop signal. One that saves first gets `SAVE_TIMEOUT` more."""
    stop: threading.Event = field(default_factory=threading.Event, compare=False)
    """Set it to stop the job from another thread."""
    examiner: str | None = None
    """"module:function", called first in each worker with a function that ends the worker on an error. It returns a
    function that is given the worker's error, once that has been reported, and may send notices about it."""
    log_dir: Path | None = None
    """Gets each worker's whole output. Of those after rank 0, only warnings and errors are then shown."""
    activity: str = "Training"
    """What the closing lines call it."""
    details: Callable[[], Mapping[str, Any]] = dict
    """Gives more entries for the status, each time that is written."""
    preload: str | None = None
    """"module:function", called in each worker before any library is imported."""
    instrument: str | None = None
    """"module:function", which gives a context manager for each worker's script to run in. Unlike with `setup`, no
    library has been imported by then."""

    def __post_init__(self) -> None:
        if not self.argv or list(self.argv) == ["-m"]:
            raise UsageError("There is nothing to run: give a script, or -m and a module.")
        if self.max_restarts < 0:
            raise UsageError(f"max_restarts cannot be {self.max_restarts}. Use a whole number, 0 or more.")
        timeout = self.hang_timeout
        if timeout not in ("auto", "off") and (isinstance(timeout, str) or not 0 < timeout < math.inf):
            raise UsageError(f"hang_timeout cannot be '{timeout}'. Use auto or off or a number of seconds.")
        if self.cwd is not None and not Path(self.cwd).is_dir():
            raise UsageError(f"The job cannot run in {self.cwd}: there is no such folder.")
        script = Path(self.cwd or "", self.argv[0])
        if self.python and self.argv[0] != "-m" and not script.exists():
            raise UsageError(f"The script {script.absolute()} does not exist. For a module, put -m before its name.")
