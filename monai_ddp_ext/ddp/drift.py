"""A periodic check that every rank still has the same weights."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from monai_ddp_ext.ddp.analysis.policy import listed
from monai_ddp_ext.ddp.reducer.control import ControlGroup
from monai_ddp_ext.errors import DDPExtError

PERIOD = 50
# Relative. Ranks normally agree exactly, but different GPU models may round an optimizer's step differently.
_TOLERANCE = 1e-5


class WeightsDiverged(DDPExtError, RuntimeError):
    """Ranks hold different values of `parameters`."""

    def __init__(self, message: str, parameters: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.parameters = tuple(parameters)


class DriftCheck:
    """Computes checksums of the weights in one step and compares them in the next, to avoid waiting for the GPU."""

    def __init__(self, names: Sequence[str], parameters: Sequence[nn.Parameter], control: ControlGroup) -> None:
        self._names, self._parameters, self._control = names, parameters, control
        self._steps = 0
        self._suspect_until = 0
        self._sums: torch.Tensor | None = None
        self._copied: torch.Event | None = None

    def step(self, suspect: bool) -> None:
        """Call once a step, with the same argument on every rank."""
        self._steps += 1
        if self._sums is not None:
            sums, self._sums = self._sums, None
            self._compare(sums)
        if suspect:
            self._suspect_until = self._steps + 1
        if self._steps in (2, 5, 10, 20) or self._steps % PERIOD == 0 or self._steps <= self._suspect_until:
            self._measure()

    def _measure(self) -> None:
        device = self._parameters[0].device
        sums = []
        for parameter in self._parameters:
            values = torch.view_as_real(parameter) if parameter.is_complex() else parameter
            values = values if values.dtype == torch.float64 else values.float()
            sums.append(torch.stack([values.sum(), torch.linalg.vector_norm(values)]).float().to(device))
        self._sums = torch.stack(sums).to("cpu", non_blocking=device.type == "cuda")
        if device.type == "cuda":
            self._copied = torch.cuda.current_stream(device).record_event()

    def _compare(self, sums: torch.Tensor) -> None:
        if self._copied is not None and not self._copied.query():
            self._copied.synchronize()
        ranks = self._control.all_gather(sums.numpy())
        allowed = _TOLERANCE * np.nan_to_num(np.abs(ranks[0]), posinf=0).sum(axis=1, keepdims=True)
        with np.errstate(invalid="ignore"):  # Not np.isclose, which in NumPy 1 takes only one tolerance.
            close = (np.abs(ranks - ranks[0]) <= allowed) | (ranks == ranks[0]) | (np.isnan(ranks) & np.isnan(ranks[0]))
        apart = ~close.all(axis=2)
        if apart.any():
            names = [self._names[index] for index in np.flatnonzero(apart.any(axis=0)).tolist()]
            raise WeightsDiverged(
                f"The workers' weights have drifted apart: by step {self._steps - 1}, worker "
                f"{np.flatnonzero(apart.any(axis=1))[0]} differs from worker 0 in {listed(names, 10)}. Every worker "
                "must run as many backward passes, use the same optimizer settings, and load or edit weights alike.",
                names,
            )
