"""A training's progress, put together from its workers' messages."""

import math
import statistics
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from monai_ddp_ext.status.curve import Curve

Message = Mapping[str, Any]


@dataclass
class Worker:
    rank: int
    pid: int | None = None
    device: str | None = None
    phase: str = "start"
    gpu_memory: int | None = None
    recent: deque[tuple[int, float, float]] = field(default_factory=lambda: deque(maxlen=60))
    """For each message: its steps, their seconds, and those of them spent waiting for data."""
    own: deque[float] = field(default_factory=lambda: deque(maxlen=40))
    has_stepped: bool = False
    is_warm: bool = False

    def add(self, message: Message) -> None:
        self.gpu_memory = message["gpu_memory"]
        if not self.is_warm:  # The first step loads kernels and tries out algorithms.
            self.recent.clear()
            self.is_warm = self.has_stepped
        self.has_stepped = True
        self.recent.append((message["steps"], message["seconds"], message["for_data"]))
        self.own.extend(message["own"])

    def to_dict(self) -> dict[str, Any]:
        steps, seconds, for_data = (sum(each[column] for each in self.recent) for column in range(3))
        return {
            **{name: getattr(self, name) for name in ("rank", "pid", "device", "phase", "gpu_memory")},
            "steps_timed": steps,
            "step_seconds": seconds / steps if steps else None,
            "data_seconds": for_data / steps if for_data else None,
            "own_seconds": statistics.median(self.own) if len(self.own) >= 5 else None,
        }


class TrainingState:
    """`earlier` is the status of the job before, whose curves go on if the training is resumed."""

    def __init__(self, earlier: Mapping[str, Any]) -> None:
        self._earlier = earlier
        self.epochs: int | None = None
        self.length: int | None = None
        self.epoch = self.step = 0
        self.score: dict[str, Any] | None = None
        self.checkpoint: dict[str, Any] | None = None
        self.resumes: list[float] = []
        self.curves = {"loss": Curve(), "score": Curve()}
        self.epoch_seconds = Curve()  # of their steps alone, in this attempt
        self._starts: deque[float] = deque(maxlen=6)  # of whole epochs
        self._seconds: float | None = None  # of this epoch's steps, unless it was resumed

    @property
    def position(self) -> float:
        """In epochs."""
        return max(self.epoch - 1, 0) + (min(self.step / self.length, 1) if self.length else 0)

    def add(self, message: Message, now: float) -> None:
        """One of rank 0's."""
        kind = message["kind"]
        if kind == "begin":
            self._begin(message)
        elif kind == "epoch":
            if self._seconds:
                self.epoch_seconds.add(self.epoch, self._seconds)
            self.length = message["length"] or (self.step if self._starts else None) or self.length
            self.epoch, self.step, self._seconds = message["epoch"], message["step"], None if message["step"] else 0
            self._starts.extend([now] * (self.step == 0))
        elif kind == "steps":
            self.step = message["step"]
            if self._seconds is not None:
                self._seconds += message["seconds"]
            if message["loss"] is not None:
                self.curves["loss"].add(self.position, message["loss"])
        elif kind == "score":
            self._add_score(message)
        elif kind == "saved":
            self.checkpoint = {"where": message["where"], "time": now}

    def _begin(self, message: Message) -> None:
        earlier, position = self._earlier, message["position"]
        if not message["is_resumed"]:
            self.curves, self.resumes, self.score = {name: Curve() for name in self.curves}, [], None
        else:
            if earlier:
                self.curves = {name: Curve(earlier["curves"][name]) for name in self.curves}
                self.resumes, self.score, self.checkpoint = earlier["resumes"], earlier["score"], earlier["checkpoint"]
            for curve in self.curves.values():
                curve.cut(position)
            self.resumes = [*(each for each in self.resumes[-99:] if each < position), position]
        self._earlier, self.epochs, self.epoch_seconds, self._seconds = {}, message["epochs"], Curve(), None
        self.epoch, self.step = int(position), self.length or 0
        self._starts.clear()

    def _add_score(self, message: Message) -> None:
        value, sign = message["value"], -1 if message["lower_is_better"] else 1
        if not self.score or sign * value > sign * self.score["best"]:
            self.score = {"best": value, "best_epoch": self.epoch}
        self.score |= {"name": message["name"], "last": value}
        self.curves["score"].add(self.position if self.length else self.epoch, value)

    def seconds_left(self, step_seconds: float | None) -> int | None:
        """From the last epochs, with their validations; in the first, from its steps. 0 only when all is done."""
        if len(self._starts) > 1:
            per_epoch = (self._starts[-1] - self._starts[0]) / (len(self._starts) - 1)
        elif step_seconds and self.length:
            per_epoch = step_seconds * self.length
        else:
            return None
        return math.ceil(max(self.epochs - self.position, 0) * per_epoch) if self.epochs else None

    def to_dict(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in ("epoch", "epochs", "step", "score", "checkpoint", "resumes")},
            "steps": self.length,
            "curves": {name: curve.points() for name, curve in self.curves.items()},
        }
