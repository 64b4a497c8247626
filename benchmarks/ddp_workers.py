"""What the AutoDDP benchmarks share: two workers, the wrappers to compare, and the check that one is right."""

import copy
import datetime
import multiprocessing
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from monai.networks import nets
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from monai_ddp_ext.ddp.analysis.graph import differentiable_tensors

WORKERS = 2
TIMEOUT = datetime.timedelta(minutes=5)
STOCK = {
    "default": DistributedDataParallel,
    "static_graph": partial(DistributedDataParallel, static_graph=True),
    "find_unused": partial(DistributedDataParallel, find_unused_parameters=True),
}


def dints() -> nn.Module:
    space = nets.TopologyInstance(channel_mul=0.25, num_blocks=4, num_depths=3, device="cpu")
    return nets.DiNTS(space, in_channels=1, num_classes=2)


# Small inputs, so that the wrapper's share of a step is larger than in any real training.
HEADLINE: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "UNet": (lambda: nets.UNet(3, 1, 2, (16, 32, 64, 128, 256), (2, 2, 2, 2), num_res_units=2), (32, 32, 32)),
    "SegResNet": (lambda: nets.SegResNet(init_filters=16), (16, 32, 32)),
    "UNETR": (lambda: nets.UNETR(1, 2, 32, feature_size=8, hidden_size=192, mlp_dim=768), (32, 32, 32)),
    "SwinUNETR": (lambda: nets.SwinUNETR(1, 2, feature_size=12, window_size=4), (64, 32, 32)),
    "DiNTS": (dints, (32, 32, 32)),
}


def loss_of(output: Any) -> torch.Tensor:
    return torch.stack([tensor.float().square().mean() for tensor in differentiable_tensors(output)]).sum()


def step(model: nn.Module, optimizer: torch.optim.Optimizer, image: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss_of(model(image)).backward()
    optimizer.step()


def check_gradients(model: DistributedDataParallel, inputs: Callable[[], tuple[Any, ...]], steps: int = 3) -> None:
    """Train, and raise unless each step's gradients are the mean of those that the plain network gets on each rank."""
    plain, optimizer = copy.deepcopy(model.module), torch.optim.SGD(model.parameters(), lr=1e-6)
    for number in range(steps):
        plain.load_state_dict(model.module.state_dict())
        for each in (plain, model):
            torch.manual_seed(WORKERS * number + dist.get_rank())
            each.zero_grad()
            loss_of(each(*inputs())).backward()
        own = list(plain.parameters())
        used = torch.tensor([parameter.grad is not None for parameter in own], dtype=torch.int32)
        mean = torch.cat([(torch.zeros_like(each) if each.grad is None else each.grad).flatten() for each in own])
        dist.all_reduce(used)
        dist.all_reduce(mean.div_(WORKERS))
        pieces, wrong = mean.split([parameter.numel() for parameter in own]), []
        for (name, ours), expected, count in zip(model.module.named_parameters(), pieces, used, strict=True):
            if ours.grad is None:
                right = not count
            else:
                right = count and torch.allclose(ours.grad.flatten(), expected, rtol=1e-4, atol=1e-6)
            wrong += [] if right else [name]
        if wrong:
            raise RuntimeError(f"wrong gradients in step {number}: {wrong[:3]}")
        optimizer.step()


def right_stock_modes(build: Callable[[], nn.Module], size: tuple[int, ...]) -> list[str]:
    right = []
    for mode, wrap in STOCK.items():
        try:
            check_gradients(wrap(build(), process_group=dist.new_group()), lambda: (torch.randn(1, 1, *size),))
            right.append(mode)
        except RuntimeError:
            pass
    return right


def join(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", TIMEOUT, WORKERS, rank)


def _work(rank: int, folder: str, results: Any, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    try:
        join(rank, folder)
        result = function(*arguments)
        dist.barrier()
    except Exception as failure:
        result = RuntimeError(f"{type(failure).__name__}: {failure}")
    results.put(result)


def on_workers(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Run `function` on two forked workers, and return their results."""
    torch.optim.SGD([torch.zeros(1)])  # pays for torch's lazy imports once, before forking
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    with tempfile.TemporaryDirectory() as folder:
        workers = [
            context.Process(target=_work, args=(rank, folder, results, function, arguments)) for rank in range(WORKERS)
        ]
        for worker in workers:
            worker.start()
        try:
            found = [results.get(timeout=3 * 3600) for _ in workers]
        finally:
            for worker in workers:
                worker.join(10)
                worker.kill()
    for result in found:
        if isinstance(result, Exception):
            raise result
    return found
