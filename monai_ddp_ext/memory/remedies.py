"""What can be changed so that a training needs less memory, and in which order. Imports no torch."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any


@dataclass(frozen=True)
class Remedies:
    """The same on every rank. The defaults change nothing."""

    expandable_segments: bool = False
    no_gpu_cache: bool = False
    activations_in_ram: bool = False
    samples: int | None = None
    """How many of a batch go through the network at once."""
    windows: int | None = None
    """The largest `sw_batch_size` in validation."""
    validate_on_cpu: bool = False
    ram_share: float = 1
    """The share of the cached cases, and of each loader's workers, that is kept."""
    pipes: bool = False
    no_loader_workers: bool = False
    nccl_sockets: bool = False

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Remedies":
        return cls(**{each.name: data[each.name] for each in fields(cls) if each.name in data})

    def of_gpu(self) -> "Remedies":
        return Remedies().with_gpu_of(self)

    def with_gpu_of(self, other: "Remedies") -> "Remedies":
        return replace(self, **{name: getattr(other, name) for name in _OF_GPU})

    def sentences(self) -> dict[str, str]:
        """For each remedy in use: what it changes, and what that costs."""
        said = {
            "expandable_segments": "The CUDA allocator uses expandable segments, which costs next to no time.",
            "no_gpu_cache": "Cases are not cached on the GPU, so each is loaded whenever it is used.",
            "activations_in_ram": "Activations wait in RAM for the backward pass, and copying them slows each step.",
            "samples": f"Each batch is split into parts of {self.samples}, which uses the GPU less fully.",
            "windows": f"Validation has an sw_batch_size of {self.windows}, which is a little slower.",
            "validate_on_cpu": "Validation stitches, post-processes and scores on the CPU, which is slower.",
            "ram_share": (
                "At most half the cases are cached, and loaders have half their workers, so steps may wait for data."
                if self.ram_share
                else "No case is cached, and loaders have at most one worker, so steps may wait for data."
            ),
            "pipes": "Loaders pass batches through pipes in place of shared memory, which copies each twice more.",
            "no_loader_workers": "Loaders have no workers, so each step waits for its data.",
            "nccl_sockets": "NCCL uses no shared memory, which is slower between GPUs that have no direct link.",
        }
        return {name: text for name, text in said.items() if getattr(self, name) != getattr(Remedies, name)}


_OF_GPU = ("expandable_segments", "no_gpu_cache", "activations_in_ram", "samples", "windows", "validate_on_cpu")


@dataclass(frozen=True)
class Spec:
    """From the parent to its workers."""

    remedies: Remedies = Remedies()
    model: str | None = None
    """If the GPU's remedies are from an earlier job: the checksum of the model that needed them."""
    step_seconds: float | None = None
    """What a training step took before any remedy, if that is known."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Spec":
        data = json.loads(text)
        return cls(**{**data, "remedies": Remedies.from_dict(data["remedies"])})


@dataclass(frozen=True)
class Facts:
    """What the workers of a failed attempt have told. A remedy that could change nothing is passed over."""

    phase: str | None = None
    """"train", "validate" or "handler", if the error came from inside a trainer's run."""
    samples: int = 1
    """In the failing forward pass, if the batch can be split."""
    windows: int = 1
    """In the failing forward pass, if their number does not change the scores."""
    is_sliding: bool = False
    has_cache: bool = False
    has_gpu_cache: bool = False
    loader_workers: int = 0
    """The most that one loader has."""
    chose_allocator: bool = False
    """The user's environment says whether segments expand, or selects another allocator."""
    is_nccl: bool = False
    """The error is NCCL's."""


def next_remedies(now: Remedies, cause: str, facts: Facts, may_split: bool, may_use_ram: bool) -> Remedies | None:
    """`now` with one more remedy for this cause, or None if there is none left. Each can be added only so often."""
    if cause == "gpu_out_of_memory":
        steps = _for_gpu(now, facts, may_split, may_use_ram)
    elif cause == "host_out_of_memory":
        steps = _for_ram(now, facts)
    elif cause in ("shared_memory", "open_files"):
        steps = _for_sharing(now, facts, cause)
    else:
        return None
    return next((step for step in steps if step != now), None)


def _for_gpu(now: Remedies, facts: Facts, may_split: bool, may_use_ram: bool) -> Iterator[Remedies]:
    if facts.phase == "validate":
        if facts.windows > 1:
            yield replace(now, windows=max(1, min(facts.windows, now.windows or facts.windows) // 4))
        yield replace(now, validate_on_cpu=True)
    if facts.phase and not facts.chose_allocator:
        yield replace(now, expandable_segments=True)
    if facts.has_gpu_cache:
        yield replace(now, no_gpu_cache=True)
    if facts.phase == "train":
        if may_use_ram:
            yield replace(now, activations_in_ram=True)
        if may_split and facts.samples > 1:
            yield replace(now, samples=-(-min(facts.samples, now.samples or facts.samples) // 2))


def _for_ram(now: Remedies, facts: Facts) -> Iterator[Remedies]:
    if facts.has_cache or facts.loader_workers > 1:
        yield replace(now, ram_share=0.5 if now.ram_share == 1 else 0)


def _for_sharing(now: Remedies, facts: Facts, cause: str) -> Iterator[Remedies]:
    """A batch in shared memory takes space in /dev/shm, and an open file for each of its tensors."""
    if facts.is_nccl and cause == "shared_memory":
        yield replace(now, nccl_sockets=True)
    if facts.loader_workers or facts.has_cache:
        yield replace(now, pipes=True)
    if facts.loader_workers:
        yield replace(now, no_loader_workers=True)
