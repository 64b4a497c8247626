"""Pass a worker's error stream on, and keep its end: a crash in compiled code leaves its cause nowhere else."""

import os
import threading
from contextlib import suppress

_KEPT_BYTES = 2**15


class ErrorStream:
    def __init__(self, destination: int) -> None:
        self._destination = os.dup(destination)
        self._read_end, self.write_end = _terminal_like(destination) if os.isatty(destination) else os.pipe()
        self._kept = b""
        self._thread = threading.Thread(target=self._copy, daemon=True)

    def start(self) -> None:
        """Call it once the worker holds `write_end`."""
        os.close(self.write_end)
        self._thread.start()

    def tail(self) -> str:
        return self._kept.decode(errors="replace")

    def finish(self, timeout: float) -> str:
        self._thread.join(timeout)
        return self.tail()

    def _copy(self) -> None:
        with suppress(OSError):  # a pseudo-terminal raises EIO when its last writer has closed
            while data := os.read(self._read_end, 2**16):
                self._kept = (self._kept + data)[-_KEPT_BYTES:]
                with suppress(OSError):  # a full disk or a closed pipe on our side must not block the worker
                    while data:
                        data = data[os.write(self._destination, data) :]
        os.close(self._read_end)
        os.close(self._destination)


def _terminal_like(terminal: int) -> tuple[int, int]:
    """Progress bars and colours depend on writing to a terminal, and on its width."""
    import fcntl
    import termios
    import tty

    read_end, write_end = os.openpty()
    tty.setraw(write_end)
    fcntl.ioctl(write_end, termios.TIOCSWINSZ, fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8)))
    return read_end, write_end
