"""What differs between the ranks within an epoch: gradients that are being accumulated, and running metrics."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from monai_ddp_ext.checkpoint.state import named, parameters_of


class RankState:
    """`metrics` are Ignite's, or MONAI's handlers. Their own `state_dict`, where there is one, calls collectives."""

    def __init__(self, objects: Mapping[str, Any], metrics: Sequence[Any]) -> None:
        self._objects = objects
        self._holders = [held for each in metrics for held in (each, vars(each).get("metric_fn")) if held is not None]
        self._optimizers = list(named(objects, Optimizer).values())
        self._stepped: set[int] = set(map(id, self._optimizers))
        self._hooks = [each.register_step_post_hook(_Noting(self._stepped)) for each in self._optimizers]

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def start_step(self) -> None:
        self._stepped.clear()

    def accumulated(self) -> list[nn.Parameter]:
        """Those with a gradient that no optimizer has used in this step."""
        waiting = (each for each in self._optimizers if id(each) not in self._stepped)
        parameters = (each for optimizer in waiting for group in optimizer.param_groups for each in group["params"])
        return [each for each in parameters if each.grad is not None]

    def dump(self) -> bytes:
        accumulated = set(map(id, self.accumulated()))
        metrics = [{name: held for name, held in vars(each).items() if _is_data(held)} for each in self._holders]
        content = {
            "gradients": {
                name: each.grad for name, each in parameters_of(self._objects).items() if id(each) in accumulated
            },
            "metrics": metrics,
            "device": self._device().type,
            "on_device": [[name for name, held in each.items() if _is_on_device(held)] for each in metrics],
        }
        torch.save(content, stream := io.BytesIO())
        return stream.getvalue()

    def load(self, dumped: bytes, with_metrics: bool) -> None:
        content, device = torch.load(io.BytesIO(dumped), map_location="cpu", weights_only=False), self._device()
        for name, parameter in parameters_of(self._objects).items():
            if name in content["gradients"]:
                parameter.grad = content["gradients"][name].to(parameter.device)
        # From another kind of device, there is no telling where the rest of the epoch will put its values.
        if with_metrics and len(content["metrics"]) == len(self._holders) and content["device"] == device.type:
            for holder, values, moved in zip(self._holders, content["metrics"], content["on_device"], strict=True):
                vars(holder).update(values | {name: _to(values[name], device) for name in moved})

    def _device(self) -> torch.device:
        return next((each.device for each in parameters_of(self._objects).values()), torch.device("cpu"))


class _Noting:
    def __init__(self, stepped: set[int]) -> None:
        self._stepped = stepped

    def __call__(self, optimizer: Optimizer, *_: Any) -> None:
        self._stepped.add(id(optimizer))


def _is_on_device(held: Any) -> bool:
    return any(map(_is_on_device, held)) if type(held) is list else isinstance(held, torch.Tensor) and not held.is_cpu


def _to(held: Any, device: torch.device) -> Any:
    if type(held) is list:
        return [_to(each, device) for each in held]
    return held.to(device) if isinstance(held, torch.Tensor) else held


def _is_data(held: Any) -> bool:
    return (
        all(map(_is_data, held)) if type(held) is list else held is None or isinstance(held, int | float | torch.Tensor)
    )
