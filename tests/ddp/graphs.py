"""Small trainings whose graph is drawn from a seed, and the gradients that one process gets for them."""

import random
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.ddp.launch_order import Collective, same_launch_order

WIDTH, LAYERS, STEPS = 6, 6, 9
TINY_BUCKETS = 300 / 2**20  # megabytes: a layer or two
IDLE_RANK = {0: 0, 5: 1}  # by step
FEATURES = (
    "dead", "changing", "by_rank", "reentrant", "non_reentrant", "repeated", "freezing", "dtypes", "autocast",
    "no_sync", "side_output", "object_output", "loss_only", "tied", "sparse", "keep_zeros", "two_backwards", "idle",
)  # fmt: skip

torch.optim.SGD([torch.zeros(1)])  # pay for torch's lazy imports once, before forking


@dataclass
class Fields:
    main: torch.Tensor
    side: torch.Tensor | None


class Opaque:
    def __init__(self, main, side):
        self.get = lambda: main


class Attributes:
    def __init__(self, main, side):
        self.main, self.side = main, side


OUTPUTS = {
    "tuple": (lambda main, side: (main, side, "text"), lambda output: output[0]),
    "dict": (lambda main, side: {"a": [main], "b": side}, lambda output: output["a"][0]),
    "dataclass": (Fields, lambda output: output.main),
    "attributes": (Attributes, lambda output: output.main),
    "opaque": (Opaque, lambda output: output.get()),
}


class Graph(nn.Module):
    """Each of `features` is a way in which real networks trouble DDP. With none given, the seed picks some."""

    def __init__(self, seed, features=None):
        super().__init__()
        self.seed = seed
        draw = self.draw()
        self.features = set(draw.sample(FEATURES, draw.randint(1, 7)) if features is None else features)
        torch.manual_seed(seed)
        dtypes = [torch.float32, torch.float64, torch.bfloat16, torch.float16] if self.has("dtypes") else [None]
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, dtype=draw.choice(dtypes)) for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, 1)
        if self.has("tied"):
            self.layers[4].weight, self.layers[4].bias = self.layers[1].weight, self.layers[1].bias
        self.side = nn.Linear(WIDTH, 1) if self.has("side_output") else None
        self.penalty = nn.Parameter(torch.ones(3)) if self.has("loss_only") else None
        self.table = nn.Embedding(9, WIDTH, sparse=True) if self.has("sparse") else None
        kinds = ["dataclass", "attributes", "opaque"] if self.has("object_output") else ["tuple", "dict"]
        self.output = draw.choice(kinds)
        self.collectives = STEPS, None  # the step from which backward launches two of its own, and their group
        self.freeze(0, dist.get_rank() if dist.is_initialized() else 0)

    def has(self, feature):
        return feature in self.features

    def draw(self, *key):
        return random.Random(repr((self.seed, key)))

    def moment(self, step, rank):
        """Graphs hold for a few steps, so that a reducer comes to trust them."""
        return step // 3 if self.has("changing") else 0, rank if self.has("by_rank") else 0

    def freeze(self, step, rank):
        if self.has("freezing"):
            draw = self.draw("freeze", step // 4, self.moment(step, rank)[1])
            for layer in self.layers:
                layer.requires_grad_(draw.random() < 0.6)

    def forward(self, x, step, rank, last=False):
        def collective(x):
            first_step, group = self.collectives
            return Collective.apply(x, group) if last and step >= first_step else x

        pack = OUTPUTS[self.output][0]
        if self.has("idle") and IDLE_RANK.get(step) == rank:
            return pack(collective(collective(x)).sum(1, keepdim=True), None)
        draw = self.draw(*self.moment(step, rank))
        if self.table is not None and (not self.has("by_rank") or (step + rank) % 3):
            x = x + self.table(torch.tensor([step % 9, rank, 4], device=x.device))
        order = list(self.layers)
        if self.features & {"dead", "changing", "by_rank"}:
            order = draw.sample(order, draw.randint(2, LAYERS - 1))
        if self.has("repeated"):
            order += draw.choices(order, k=2)
        ways = [None] + [True] * self.has("reentrant") + [False] * self.has("non_reentrant")
        for depth, layer in enumerate(order):

            def block(x, layer=layer):
                return x + layer(x.to(layer.weight.dtype)).float().tanh()

            way = draw.choice(ways)
            x = block(x) if way is None else checkpoint(block, x, use_reentrant=way)
            x = collective(x) if depth < 2 else x
        return pack(self.head(x), None if self.side is None else self.side(x))

    def backward(self, model, step, rank, scale):
        """One rank's share of a step. `model` is this graph or its wrapper."""
        self.freeze(step, rank)
        passes = 1 + self.has("no_sync") * (1 + rank % 2)
        for index in range(passes):
            seed = torch.Generator().manual_seed(1000 * step + 10 * rank + index)
            x = torch.randn(3, WIDTH, generator=seed).to(self.head.weight.device).requires_grad_()
            last = index == passes - 1
            with nullcontext() if last or model is self else model.no_sync():
                with torch.autocast(x.device.type, enabled=self.has("autocast")):
                    prediction = OUTPUTS[self.output][1](model(x, step if last else step + 3, rank, last)).float()
                loss = prediction.square().mean()
                if self.penalty is not None:
                    loss = loss + (self.penalty * (rank + 1)).square().mean()
                if self.has("two_backwards"):
                    scale(prediction.mean()).backward(retain_graph=True)
                scale(loss).backward()


def gradients(network):
    return {name: None if p.grad is None else p.grad.detach().clone() for name, p in network.named_parameters()}


def mean_of_ranks(reference, step):
    """Each rank's gradients, computed here from zero, and averaged in double precision."""
    totals = dict.fromkeys(dict(reference.named_parameters()))
    for rank in range(dist.get_world_size()):
        reference.zero_grad()
        reference.backward(reference, step, rank, lambda loss: loss * (8 if reference.has("autocast") else 1))
        for name, gradient in gradients(reference).items():
            if gradient is not None:
                share = gradient.to_dense().double() / dist.get_world_size()
                total, size = totals[name] or (0, 0)
                totals[name] = total + share, max(size, share.abs().max().item())
    return totals


def train(seed, wrap, features=None, rewrap=False, device="cpu", blocking=False):
    """Train, and return the wrapper and all gradients.

    In each step the gradients must be one process's, and the ranks must launch their collectives in one order.
    """
    network, reference = Graph(seed, features).to(device), Graph(seed, features).to(device)
    model, seen = wrap(network), []
    stays_scaled = network.has("autocast") and network.has("dtypes")  # a GradScaler refuses half-precision weights
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01 / 8 if stays_scaled else 0.01)
    scaler = torch.amp.GradScaler(torch.device(device).type, init_scale=8, enabled=network.has("autocast"))
    for step in range(STEPS):
        if rewrap:
            model = None
            model = wrap(network)
        reference.load_state_dict(network.state_dict())
        optimizer.zero_grad(set_to_none=not network.has("keep_zeros"))
        had = {name for name, gradient in gradients(network).items() if gradient is not None}
        with same_launch_order(blocking):
            network.backward(model, step, dist.get_rank(), scaler.scale)
        seen.append(gradients(network))
        for name, expected in mean_of_ranks(reference, step).items():
            actual, where = seen[-1][name], f"seed {seed}, step {step}, {name}, {sorted(network.features)}"
            if expected is None:
                assert (actual is None) == (name not in had), where
                assert actual is None or not actual.to_dense().any(), where
            else:
                assert actual is not None, where
                slack = 16 * torch.finfo(actual.dtype).eps * max(expected[1], 0.1)
                assert (actual.to_dense().double() - expected[0]).abs().max() <= slack, where
                assert actual.is_sparse == (name == "table.weight"), where
        if network.has("autocast") and not stays_scaled:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
    return model, seen
