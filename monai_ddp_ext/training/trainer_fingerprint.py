"""The fingerprint of a trainer, taken when it starts and before anything is loaded into it."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from ignite.engine import Engine
from ignite.handlers.param_scheduler import ParamScheduler
from torch import nn
from torch.optim import Optimizer, lr_scheduler
from torch.utils.data import Dataset

from monai_ddp_ext import collectives
from monai_ddp_ext.checkpoint.state import KERNEL_CHOICES, held_by, loader_of, named
from monai_ddp_ext.data.cases import Case, contents, listed_cases
from monai_ddp_ext.training.cases import case_facts
from monai_ddp_ext.training.fingerprint import Facts, Fingerprint, checksum
from monai_ddp_ext.training.settings import settings_of


def trainer_fingerprint(engines: list[Engine], objects: Mapping[str, Any]) -> Fingerprint:
    """Every rank must call this, and rank 0 gets the result. `engines` has the trainer first."""
    of_loaders = loader_fingerprint(list(map(loader_of, engines)))
    if collectives.rank() != 0:
        return {}
    epochs = {"number of epochs": {"": str(engines[0].state.max_epochs)}}
    return {**epochs, **of_loaders, **objects_fingerprint(objects), **changeable_settings(engines)}


def objects_fingerprint(objects: Mapping[str, Any]) -> Fingerprint:
    return {
        "network": _each(_network_facts, named(objects, nn.Module)),
        "optimizer": _each(_optimizer_facts, named(objects, Optimizer)),
        "scheduler": _each(_scheduler_facts, {name: held for name, held in objects.items() if _is_scheduler(held)}),
    }


def loader_fingerprint(loaders: list[Any]) -> Fingerprint:
    """Every rank must call this, and rank 0 gets the result. The training loader is first."""
    shards = collectives.all_gather_object(list(map(_cases, loaders)))
    if collectives.rank() != 0:
        return {}
    fingerprint = {"batch size": {"": str(getattr(loaders[0], "batch_size", None))}, "cases": {}}
    for number, (loader, parts) in enumerate(zip(loaders, zip_longest(*shards, fillvalue=()), strict=False)):
        # Of a dataset that is no list, only the shards are known.
        suffix = _on_workers() if listed_cases(getattr(loader, "dataset", None)) is None else ""
        name = f"{_role(number)} cases{suffix}"
        fingerprint["cases"] |= case_facts((case for part in parts for case in part), name)
    return fingerprint | {"transforms": _transform_facts(loaders)}


def changeable_settings(engines: list[Engine]) -> Fingerprint:
    """Those that no checkpoint restores, should a handler change them in mid-training."""
    losses = {name: held for name, held in held_by(engines[0]).items() if "loss" in name and callable(held)}
    return {"loss": _each(settings_of, losses), "transforms": _transform_facts(list(map(loader_of, engines)))}


def _transform_facts(loaders: list[Any]) -> Facts:
    by_role = {_role(number): _transforms(getattr(each, "dataset", None)) for number, each in enumerate(loaders)}
    return _each(settings_of, by_role)


def _each(facts_of: Any, objects: Mapping[str, Any]) -> Facts:
    return {key: value for name, held in objects.items() for key, value in facts_of(held, name).items()}


def _role(number: int) -> str:
    return "training" if number == 0 else "validation" if number == 1 else f"validation {number}"


def _on_workers() -> str:
    """A fact with this in its name is not compared with one from another number of workers."""
    return f" on {collectives.size()} worker(s)"


def _cases(loader: Any) -> list[Case]:
    dataset, sampler = getattr(loader, "dataset", None), getattr(loader, "sampler", None)
    cases = contents(dataset)
    indices = getattr(getattr(sampler, "sampler", sampler), "indices", None)  # a fold, through SubsetRandomSampler
    return cases if indices is None or listed_cases(dataset) is None else [cases[int(index)] for index in indices]


def _transforms(dataset: Any) -> list[Any]:
    """Its own, and those of the datasets inside it."""
    if not isinstance(dataset, Dataset):
        return []
    inner = [*getattr(dataset, "datasets", ()), getattr(dataset, "dataset", None), getattr(dataset, "data", None)]
    own = [transform] if callable(transform := getattr(dataset, "transform", None)) else []
    return own + [transform for part in inner for transform in _transforms(part)]


def _network_facts(module: nn.Module, name: str) -> Facts:
    parameters = [(key, each) for key, each in module.named_parameters() if not nn.parameter.is_lazy(each)]
    dropout = sorted({vars(layer).get("p", 0) for layer in module.modules() if "Dropout" in type(layer).__name__})
    return {
        f"shapes of {name}": checksum([(key, tuple(each.shape)) for key, each in parameters]),
        f"frozen parameters of {name}": checksum([key for key, each in parameters if not each.requires_grad]),
        f"dropout of {name}": str(dropout),
    }


def _optimizer_facts(optimizer: Optimizer, name: str) -> Facts:
    facts = {name: type(optimizer).__name__, f"{name}.sizes": str([len(g["params"]) for g in optimizer.param_groups])}
    for number, group in enumerate(optimizer.param_groups):
        for key in sorted(group.keys() - {"params", "param_names", *KERNEL_CHOICES}):
            facts |= settings_of(group[key], f"{name}{f'[{number}]' * bool(number)}.{key}")
    return facts


def _is_scheduler(held: object) -> bool:
    return isinstance(held, lr_scheduler.LRScheduler | lr_scheduler.ReduceLROnPlateau | ParamScheduler)


def _scheduler_facts(scheduler: object, name: str) -> Facts:
    # A whole number may count steps, of which other workers make more or fewer.
    facts = settings_of(scheduler, name, every_attribute=True)
    return {key + _on_workers() * value.strip("[]").replace(", ", "").isdigit(): value for key, value in facts.items()}
