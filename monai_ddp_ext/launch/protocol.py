"""Messages between the supervisor, its agent and the workers. They pass through sockets, so a full disk loses none."""

import json
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from monai_ddp_ext.variables import CHANNEL

LARGEST_MESSAGE = 2**17

Message = dict[str, Any]


def python_command(module: str, interpreter: str = sys.executable) -> list[str]:
    """Run `main()` of one of our modules. Unlike -m, this keeps files in the working folder from shadowing ours."""
    root = str(Path(__file__).parents[2])
    path = f"import sys; sys.path[:] = dict.fromkeys([*filter(None, sys.path), {root!r}])"
    return [interpreter, "-u", "-c", f"{path}; from {module} import main; main()"]


def address(end: socket.socket) -> str:
    """The value of `CHANNEL` for a process that inherits this socket."""
    return f"{end.fileno()}:{os.fstat(end.fileno()).st_ino}"


def inherited() -> socket.socket | None:
    """This worker's socket. A process that a worker started may have the variable, and another file at that number."""
    with suppress(OSError, ValueError):
        descriptor, inode = map(int, os.environ.get(CHANNEL, "").split(":"))
        if os.fstat(descriptor).st_ino == inode:
            end = socket.socket(fileno=os.dup(descriptor))
            end.settimeout(None)  # whatever the script's default
            return end
    return None


def post(end: socket.socket | Path, **message: Any) -> None:
    """Send one datagram, or add one line to a file. Nobody ever waits for a reader that has stopped or gone."""
    data = json.dumps(message, ensure_ascii=False).encode(errors="backslashreplace")
    with suppress(OSError):
        if isinstance(end, Path):
            with end.open("ab") as file:
                file.write(data + b"\n")
        else:
            end.send(data, socket.MSG_DONTWAIT)
