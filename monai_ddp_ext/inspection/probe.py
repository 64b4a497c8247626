"""Finding the mode that a network needs without its training: a few steps on random input, in this process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from monai_ddp_ext.compat import torch as torch_compat
from monai_ddp_ext.ddp.analysis.graph import differentiable_tensors
from monai_ddp_ext.ddp.analysis.policy import Decision
from monai_ddp_ext.ddp.wrapper import AutoDDP
from monai_ddp_ext.errors import UsageError

Shape = tuple[int, ...]

torch_compat.INSPECT.require()

_EDGES = {1: (64, 256), 2: (64, 96, 128, 224, 256, 270), 3: (32, 64, 96, 128)}


@dataclass(frozen=True)
class Subject:
    """A network, and what its source says of it."""

    network: nn.Module
    shape: Shape | None = None  # of one input, without the batch
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Probe:
    decision: Decision
    shapes: tuple[Shape, ...]
    outputs: int


def probe(subject: Subject, shapes: Sequence[Shape], steps: int) -> Probe:
    """Run `steps` passes with every output in the loss. With no `shapes`, use the smallest input found to fit."""
    network = subject.network.cpu().train()
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise UsageError(f"{type(network).__name__} has no trainable parameters, so it needs no DDP mode.")
    for layer in network.modules():
        if isinstance(layer, nn.SyncBatchNorm):
            layer.__class__ = _AnyBatchNorm  # type: ignore[assignment]
    with torch.random.fork_rng(devices=[]), _group_of_one():
        torch.manual_seed(0)
        fitting = _first_to_fit(network, [tuple(shapes)] if shapes else [(guess,) for guess in _guesses(subject)])
        model = AutoDDP(network)
        for _ in range(steps):
            model.zero_grad()
            outputs = differentiable_tensors(model(*_inputs(network, fitting)))
            if outputs:
                torch.stack([output.abs().float().mean() for output in outputs]).sum().backward()
    if model.decision is None:
        raise UsageError(f"No output of {type(network).__name__} depends on a trainable parameter.")
    return Probe(model.decision, fitting, len(outputs))


class _AnyBatchNorm(nn.modules.batchnorm._BatchNorm):
    """SyncBatchNorm as one CPU process would run it."""

    def _check_input_dim(self, input: torch.Tensor) -> None:
        pass


def _inputs(network: nn.Module, shapes: Sequence[Shape]) -> list[torch.Tensor]:
    return [torch.rand(shape, dtype=next(network.parameters()).dtype) for shape in shapes]


def _first_to_fit(network: nn.Module, candidates: Sequence[tuple[Shape, ...]]) -> tuple[Shape, ...]:
    problem = "has no layer that shows the shape of its input"
    for shapes in candidates:
        try:
            with torch.no_grad():
                network(*_inputs(network, shapes))
            return shapes
        except Exception as failure:
            if shapes is candidates[0]:
                tried = " and ".join("x".join(map(str, shape)) for shape in shapes)
                problem = f"does not run on an input of {tried} ({type(failure).__name__}: {failure})"
    raise UsageError(
        f"{type(network).__name__} {problem}. Give the shape of a batch, such as --shape 1,1,96,96,96, "
        "once for each input."
    )


def _guesses(subject: Subject) -> Iterator[Shape]:
    """Likely shapes of a batch, the cheapest first."""
    network = subject.network
    batch = 2 if any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in network.modules()) else 1
    convolutions = [layer for layer in network.modules() if isinstance(layer, nn.modules.conv._ConvNd)]
    stated = [subject.shape] if subject.shape else []
    if size := getattr(network, "in_shape", None):  # MONAI's classifiers and regressors
        stated.append((getattr(network, "in_channels", 1), *size))
    if not convolutions:
        linear = next((layer for layer in network.modules() if isinstance(layer, nn.Linear)), None)
        yield from ((batch, *shape) for shape in stated + ([(linear.in_features,)] if linear else []))
        return
    widths = [layer.in_channels for layer in convolutions]
    channels = [*(shape[0] for shape in stated), getattr(network, "in_channels", None), widths[0], min(widths)]
    for count in dict.fromkeys(count for count in channels if isinstance(count, int)):
        dimensions = len(convolutions[0].kernel_size)
        sizes = [(edge,) * dimensions for edge in _EDGES[dimensions]]
        sizes += [shape[1:] for shape in stated] + list(_fixed_sizes(network))
        for size in sorted(dict.fromkeys(sizes), key=lambda size: torch.Size(size).numel()):
            yield batch, count, *size


def _fixed_sizes(network: nn.Module) -> Iterator[Shape]:
    """The image size that MONAI's vision transformers were built for."""
    for layer in network.modules():
        patches, patch = getattr(layer, "feat_size", None), getattr(layer, "patch_size", None)
        if isinstance(patches, tuple) and isinstance(patch, tuple):
            yield tuple(count * edge for count, edge in zip(patches, patch, strict=False))


@contextmanager
def _group_of_one() -> Iterator[None]:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()
