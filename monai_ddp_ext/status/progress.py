"""What a worker tells its supervisor of its progress. Without one, every function here returns at once.

It goes by UDP on loopback, so no disk and no reader can hold up a step, and it works on Windows too.
"""

import json
import math
import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from monai_ddp_ext.variables import STATUS

_SECONDS_BETWEEN_MESSAGES = 0.5
_SYNCHRONISE_EVERY = 16  # steps


class _Sender:
    def __init__(self, port: str, token: str) -> None:
        self.pid, self._address = os.getpid(), ("127.0.0.1", int(port))
        self._header = {"token": token, "rank": int(os.environ["RANK"])}
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.setblocking(False)

    def send(self, **message: Any) -> None:
        if os.getpid() == self.pid:
            with suppress(OSError):
                self._socket.sendto(json.dumps(self._header | message).encode(), self._address)


class _Clock:
    """Of the running step, and the sums of the steps since the last message."""

    def __init__(self) -> None:
        self.began = self.backward_began = time.perf_counter()
        self.backward: float | None = None
        self.step, self.next_message = 0, 0.0
        self.clear()

    def clear(self) -> None:
        self.steps, self.seconds, self.for_data = 0, 0.0, 0.0
        self.own: list[float] = []
        self.losses: list[float] = []


_sender: _Sender | None = None
_clock, _phase = _Clock(), ""


def connect() -> None:
    global _sender
    with suppress(KeyError, OSError):
        _sender = _Sender(*os.environ.pop(STATUS).split())
        _sender.send(kind="worker", pid=_sender.pid, local_rank=int(os.environ["LOCAL_RANK"]))


def phase(name: str) -> None:
    global _phase
    if _sender and name != _phase:
        _phase = name
        flush()
        _sender.send(kind="phase", phase=name)


def begin(epochs: int | None, position: float, is_resumed: bool) -> None:
    """`position` counts the epochs that are done, and the share of the next."""
    if _sender:
        _sender.send(kind="begin", epochs=epochs, position=position, is_resumed=is_resumed)


def start_epoch(epoch: int, step: int, length: int | None) -> None:
    """`epoch` counts from 1, and `step` those that are done in it."""
    if _sender:
        flush()
        _sender.send(kind="epoch", epoch=epoch, step=step, length=length)
        phase("train")
        _clock.step = step


def start_clock() -> None:
    """The time since the last step belongs to no step."""
    _clock.began = time.perf_counter()


def got_batch() -> None:
    _clock.for_data += time.perf_counter() - _clock.began


def before_backward() -> None:
    """Workers wait for each other in the backward pass, so the rest of a step shows which of them is slow."""
    if not _sender:
        return
    if cuda := _cuda():
        if _clock.step % _SYNCHRONISE_EVERY != 1:
            return
        cuda.synchronize()  # Or only the time to queue the kernels would count.
    _clock.backward, _clock.backward_began = 0, time.perf_counter()


def after_backward() -> None:
    if _clock.backward is not None:
        _clock.backward = time.perf_counter() - _clock.backward_began


def end_step(read_loss: Callable[[bool], float | None] | None = None) -> None:
    """`read_loss` is told whether it may wait for the GPU."""
    if not _sender:
        return
    clock, now = _clock, time.perf_counter()
    is_due = now >= clock.next_message
    clock.step, clock.steps, clock.seconds = clock.step + 1, clock.steps + 1, clock.seconds + now - clock.began
    if clock.backward is not None:
        clock.own.append(now - clock.began - clock.backward)
    if read_loss and (loss := read_loss(is_due)) is not None and math.isfinite(loss):
        clock.losses.append(loss)
    clock.backward, clock.began = None, now
    if is_due:
        flush()


def waited_for_others() -> None:
    """After `end_step`. The time since then belongs to that step, but not to this worker's own part of it."""
    now = time.perf_counter()
    _clock.seconds, _clock.began = _clock.seconds + now - _clock.began, now


def flush() -> None:
    clock = _clock
    if not (_sender and clock.steps):
        return
    sums = {"steps": clock.steps, "seconds": clock.seconds, "for_data": clock.for_data, "own": clock.own[-20:]}
    loss, cuda = sum(clock.losses) / len(clock.losses) if clock.losses else None, _cuda()
    _sender.send(kind="steps", step=clock.step, loss=loss, gpu_memory=cuda and cuda.memory_reserved(), **sums)
    clock.clear()
    clock.next_message = time.perf_counter() + _SECONDS_BETWEEN_MESSAGES


def score(name: str, value: Any, lower_is_better: bool = False) -> None:
    """Anything but one finite number is passed over."""
    with suppress(TypeError, ValueError, RuntimeError):
        if _sender and math.isfinite(number := float(value)):
            flush()
            _sender.send(kind="score", name=name, value=number, lower_is_better=lower_is_better)


def saved(where: str) -> None:
    if _sender:
        _sender.send(kind="saved", where=where)


def _cuda() -> Any:
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda and cuda.is_initialized() else None
