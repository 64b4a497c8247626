"""Saying at once that the weights have turned NaN. A loop of the user's own would train on to its end."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import nn

from monai_ddp_ext import notices

logger = logging.getLogger(__name__)

_SMALL = 4096

listeners: list[Callable[[], None]] = []
"""Called on every rank after the warning."""


class NanWarning:
    """A NaN loss reaches nearly every parameter, so each step looks at three small ones, and at one other in turn."""

    def __init__(self, network: str, parameters: Sequence[nn.Parameter], rank: int) -> None:
        dense = [each for each in parameters if each.layout == torch.strided and each.device == parameters[0].device]
        small = [each for each in dense if each.numel() <= _SMALL] or dense
        self._network, self._parameters, self._rank = network, dense, rank
        self._always = [small[0], small[len(small) // 2], small[-1]] if small else []
        self._looks = 0
        self._pending: tuple[torch.Tensor, torch.Event] | None = None

    def look(self) -> None:
        """Call it before each forward pass. On a GPU the answer is read in a later call, so nothing waits for it."""
        if not self._always or (self._always[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        if self._pending:
            total, copied = self._pending
            if not copied.query():
                return
            self._pending = None
            self._judge(total)
        self._looks += 1
        chosen = [*self._always, self._parameters[self._looks % len(self._parameters)]]
        with torch.no_grad():
            total = torch.stack([each.sum().isnan() for each in chosen]).any()
        if total.is_cuda:
            self._pending = total.to("cpu", non_blocking=True), torch.cuda.current_stream(total.device).record_event()
        else:
            self._judge(total)

    def _judge(self, is_nan: torch.Tensor) -> None:
        if not is_nan:
            return
        self._always = []
        if self._rank == 0:
            notices.warn(
                logger,
                f"The weights of {self._network} are NaN after {self._looks - 1} forward passes, and will stay so. "
                "Check the images for NaN with `monai-ddp cases check`, then lower the learning rate.",
            )
        for listener in listeners:
            listener()
