"""Pass the workers' output on, so that a reader that pauses is known and one that goes away does them no harm."""

import os
import queue
import select
import stat
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from monai_ddp_ext.compat.system import IS_WINDOWS
from monai_ddp_ext.launch.streams import WAIT_AFTER_STOP
from monai_ddp_ext.launch.worker_log import WorkerLog

_KEPT_BYTES = 2**17  # room for the stacks of a hundred threads
_ATOMIC_BYTES = getattr(select, "PIPE_BUF", 4096)
_NOTICEABLE = 0.1  # seconds in one write


class Relay:
    """Copies from `write_end` to a destination, and keeps the end: a crash in compiled code leaves no other trace."""

    def __init__(
        self, destination: int, on_loss: Callable[[OSError], None] | None = None, edit: Callable[[bytes], bytes] = bytes
    ) -> None:
        self._destination, self._on_loss, self._edit = os.dup(destination), on_loss, edit
        is_terminal = not IS_WINDOWS and os.isatty(destination)
        self._read_end, self.write_end = _terminal_like(destination) if is_terminal else os.pipe()
        self._kept, self._drops, self._is_started = b"", False, False
        self._writing_since: float | None = None
        # Two threads, so that reading can go on while a write never returns.
        self._chunks: queue.Queue[bytes] = queue.Queue(maxsize=1)
        self._reader, self._writer = (threading.Thread(target=each, daemon=True) for each in (self._read, self._write))

    def start(self) -> None:
        """Call it once the workers hold `write_end`."""
        if not self._is_started:
            self._is_started = True
            os.close(self.write_end)
            self._reader.start()
            self._writer.start()

    def tail(self) -> str:
        return self._kept.decode(errors="replace")

    @property
    def blocked_for(self) -> float:
        since = self._writing_since
        return 0.0 if since is None or self._drops else time.monotonic() - since

    @property
    def is_done(self) -> bool:
        return not self._reader.is_alive() and (self._drops or not self._writer.is_alive())

    def drop_the_rest(self) -> None:
        self._drops = True

    def _read(self) -> None:
        with suppress(OSError):  # a pseudo-terminal raises EIO when its last writer has closed
            while data := os.read(self._read_end, 2**16):
                self._kept = (self._kept + data)[-_KEPT_BYTES:]
                if shown := self._edit(data):
                    self._hand_over(shown)
        os.close(self._read_end)
        if rest := self._edit(b""):
            self._hand_over(rest)
        self._hand_over(b"")

    def _hand_over(self, data: bytes) -> None:
        while not self._drops:
            with suppress(queue.Full):
                return self._chunks.put(data, timeout=0.1)

    def _write(self) -> None:
        while not self._drops and (data := self._chunks.get()):
            try:
                for piece in _pieces(data):
                    self._writing_since = time.monotonic()
                    _write_all(self._destination, piece)
            except OSError as failure:  # A full disk or a closed pipe on our side must not block the worker.
                on_loss, self._on_loss = self._on_loss, None
                if on_loss:
                    on_loss(failure)
            self._writing_since = None
        os.close(self._destination)


class Output:
    """The relays of one attempt. Each worker has its own for errors, and all share one for standard output."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._tell_loss = partial(_tell_loss, warn)
        shared = Relay(1, self._tell_loss) if _has_reader(1) else None
        self._relays = [shared] if shared else []
        self.stdout = shared.write_end if shared else None
        """For `Popen`. None where the workers can write directly, as to a file."""

    def errors_to(self, destination: int) -> Relay:
        self._relays.append(Relay(destination))
        return self._relays[-1]

    def through(self, log: WorkerLog, stderr: int) -> tuple[int, Relay]:
        """A worker's own standard output, and its errors."""
        self._relays += [Relay(1, self._tell_loss, log.stream(False)), Relay(stderr, edit=log.stream(True))]
        return self._relays[-2].write_end, self._relays[-1]

    def start(self) -> None:
        for relay in self._relays:
            relay.start()

    @property
    def unread_for(self) -> float:
        """For how long it has not been read, as under `| less` or after Ctrl-S. 0 while it is."""
        seconds = max((relay.blocked_for for relay in self._relays), default=0.0)
        return seconds if seconds > _NOTICEABLE else 0.0

    def drop_if_unread(self) -> None:
        """Call it repeatedly once the job is to stop. A worker that cannot print can neither save nor end."""
        for relay in self._relays:
            if relay.blocked_for > WAIT_AFTER_STOP:
                relay.drop_the_rest()

    def finish(self, timeout: float, is_stopped: Callable[[], object]) -> None:
        """Wait until all is passed on. Time that the reader takes counts only once the job is stopped."""
        deadline = time.monotonic() + timeout
        while not all(relay.is_done for relay in self._relays) and time.monotonic() < deadline:
            if is_stopped():
                self.drop_if_unread()
            elif self.unread_for:
                deadline = time.monotonic() + timeout
            time.sleep(0.005)


def _has_reader(descriptor: int) -> bool:
    """Whether it is a pipe, a socket or a terminal, whose other end can pause or close."""
    mode = os.fstat(descriptor).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or (not IS_WINDOWS and os.isatty(descriptor))


def _tell_loss(warn: Callable[[str], None], failure: OSError) -> None:
    warn(f"Standard output was closed ({failure.strerror}). The job goes on, and what it prints there is lost.")


def _pieces(data: bytes) -> Iterator[bytes]:
    """Whole lines where possible, and few enough that a pipe takes them in one piece, between other writers' lines."""
    while data:
        end = len(data) if len(data) <= _ATOMIC_BYTES else data.rfind(b"\n", 0, _ATOMIC_BYTES) + 1 or _ATOMIC_BYTES
        yield data[:end]
        data = data[end:]


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # Whoever shares the pipe has made it non-blocking.
            time.sleep(0.01)


def _terminal_like(terminal: int) -> tuple[int, int]:
    """Progress bars and colours depend on writing to a terminal, and on its width."""
    import fcntl
    import termios
    import tty

    read_end, write_end = os.openpty()
    tty.setraw(write_end)
    with suppress(OSError):  # The terminal may have been closed just now.
        fcntl.ioctl(write_end, termios.TIOCSWINSZ, fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8)))
    return read_end, write_end
