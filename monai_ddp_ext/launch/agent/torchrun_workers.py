"""Starting a node's workers as torchrun's flags ask: log files, NUMA binding, virtual ranks and the file timer."""

import os
import socket
import sys
import tempfile
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from string import Template
from typing import IO, Any, TextIO

from torch.distributed.elastic.multiprocessing import LogsDest
from torch.distributed.elastic.multiprocessing.tail_log import TailLog
from torch.distributed.elastic.utils import macros

from monai_ddp_ext.compat import torch as torch_compat
from monai_ddp_ext.devices.gpus import MASK

Start = Callable[[int, dict[str, str], IO[str] | None, IO[str] | None, Sequence[str]], None]
"""Starts one worker from its local rank, environment, log files and command."""

_TIMER_FILE = "TORCHELASTIC_TIMER_FILE"


class TorchrunWorkers:
    """`config` is torchrun's `LaunchConfig`. It has no field for a flag that the installed torch lacks."""

    def __init__(self, config: Any, wants_logs: bool) -> None:
        self._config, self._wants_logs = config, wants_logs
        self._opened = ExitStack()

    def start(self, command: Sequence[str], variables: Sequence[dict[str, str]], start: Start) -> None:
        config, envs = self._config, dict(enumerate(variables))
        logs = config.logs_specs.reify(envs) if self._wants_logs else LogsDest()
        timer = self._start_timer()
        for local_rank, own in envs.items():
            env = {**os.environ, **own, **timer}
            if getattr(config, "virtual_local_rank", False):
                gpus = env[MASK].split(",") if env.get(MASK) else []
                env.update({"LOCAL_RANK": "0", MASK: gpus[local_rank] if gpus else env.get(MASK, str(local_rank))})
            out, err = (self._open(paths.get(local_rank)) for paths in (logs.stdouts, logs.stderrs))
            argv = macros.substitute(list(command), str(local_rank))
            numa = getattr(config, "numa_options", None)
            torch_compat.start_numa_bound(partial(start, local_rank, env, out, err), argv, local_rank, numa)
        self._show_logs(logs, envs)

    def finish(self) -> None:
        """Once the workers have ended: show the rest of their logs, and close the files."""
        self._opened.close()

    def _open(self, path: str | None) -> TextIO | None:
        return self._opened.enter_context(open(path, "w", buffering=1, errors="replace")) if path else None

    def _show_logs(self, logs: Any, envs: dict[int, dict[str, str]]) -> None:
        config, prefixes = self._config, None
        if template := config.log_line_prefix_template:
            fill = partial(Template(template).safe_substitute, role_name=config.role, hostname=socket.gethostname())
            prefixes = {local_rank: fill(rank=env["RANK"], local_rank=local_rank) for local_rank, env in envs.items()}
        for name, files in (("stdout", logs.tee_stdouts), ("stderr", logs.tee_stderrs)):
            self._opened.callback(TailLog(config.role, files, getattr(sys, name), prefixes).start().stop)
            wanted = getattr(config, f"duplicate_{name}_filters", None)
            if wanted and (copy := self._open(getattr(logs, f"filtered_{name}"))):
                tail = TailLog(config.role, files, copy, prefixes, log_line_filter=partial(_holds_any, wanted))
                self._opened.callback(tail.start().stop)

    def _start_timer(self) -> dict[str, str]:
        """The server behind `torch.distributed.elastic.timer.expires`, which kills a worker that overruns."""
        if os.environ.get("TORCHELASTIC_ENABLE_FILE_TIMER") != "1":
            return {}
        from torch.distributed.elastic.timer import FileTimerServer

        path = os.environ.get(_TIMER_FILE) or os.path.join(tempfile.gettempdir(), f"watchdog_timer_{uuid.uuid4()}")
        server = FileTimerServer(path, self._config.run_id, max_interval=0.1)
        server.start()
        self._opened.callback(server.stop)
        return {_TIMER_FILE: path}


def _holds_any(texts: Sequence[str], line: str) -> bool:
    return any(text in line for text in texts)
