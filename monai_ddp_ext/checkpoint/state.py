"""What a training consists of: finding the objects to save, and loading them again."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeVar

from ignite.engine import Engine
from ignite.handlers import Checkpoint, EMAHandler
from ignite.metrics import Metric
from monai.handlers import EarlyStopHandler, LrScheduleHandler
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from monai_ddp_ext.checkpoint.smart_cache import CachedCases
from monai_ddp_ext.compat import monai as monai_compat
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.events import attached

T = TypeVar("T")

# An optimizer's settings that depend on the device, and not on what is trained.
KERNEL_CHOICES = ("foreach", "fused", "capturable")


def held_by(engine: Engine) -> dict[str, Any]:
    """Its attributes, and those of its state, where MONAI's AdversarialTrainer keeps its networks."""
    return vars(engine) | {name: held for name, held in vars(engine.state).items() if name not in vars(engine)}


def loader_of(engine: Engine) -> Any:
    return getattr(engine, "data_loader", engine.state.dataloader)


def named(objects: Mapping[str, Any], kind: type[T]) -> dict[str, T]:
    return {name: held for name, held in objects.items() if isinstance(held, kind)}


def stateful_objects(engines: list[Engine], extra: Mapping[str, Any]) -> dict[str, Any]:
    """By a name that is the same on every rank: what the trainer holds, the handlers' state, then `extra`."""
    loader = loader_of(engines[0])
    objects = {name: held for name, held in held_by(engines[0]).items() if _has_state(held) and held is not loader}
    for number, engine in enumerate(engines):
        objects[f"best_{number}"] = _BestScore(engine)
    seen: Counter[str] = Counter()
    for handler in attached(engines, object):
        held = _state_of(handler)
        if _has_state(held):
            kind = "EMAHandler" if isinstance(handler, EMAHandler) else type(held).__name__
            objects[f"{kind}_{seen[kind]}"] = held
            seen[kind] += 1
    return unwrapped({**objects, **CachedCases.of(loader), **extra})


def unwrapped(objects: Mapping[str, Any]) -> dict[str, Any]:
    return {name: held.module if isinstance(held, DistributedDataParallel) else held for name, held in objects.items()}


def _state_of(handler: object) -> object:
    if isinstance(handler, LrScheduleHandler):
        return handler.lr_scheduler
    if isinstance(handler, EMAHandler):
        return handler.ema_model
    if isinstance(handler, EarlyStopHandler):
        monai_compat.EARLY_STOPPING.require(handler)
        return handler._handler
    return None if isinstance(handler, Checkpoint) else handler  # `SafeSaver` keeps what a saver knows.


def _has_state(held: object) -> bool:
    # `RankState` keeps the metrics, which differ between ranks.
    return not isinstance(held, Engine | Metric) and hasattr(held, "state_dict") and hasattr(held, "load_state_dict")


def state_of(objects: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's entries for `objects`. Handlers unfreeze layers and add groups, which no `state_dict` shows."""
    parameters = parameters_of(objects)
    names = {id(parameter): name for name, parameter in parameters.items()}
    return {
        "objects": {name: held.state_dict() for name, held in objects.items()},
        "requires_grad": {name: parameter.requires_grad for name, parameter in parameters.items()},
        "param_groups": {
            name: [[names.get(id(parameter)) for parameter in group["params"]] for group in optimizer.param_groups]
            for name, optimizer in named(objects, Optimizer).items()
        },
    }


def load_state(objects: Mapping[str, Any], checkpoint: Mapping[str, Any]) -> list[str]:
    """Return what could not be restored."""
    parameters, missed = parameters_of(objects), []
    for name, requires_grad in checkpoint.get("requires_grad", {}).items():
        if name in parameters:
            parameters[name].requires_grad_(requires_grad)
    for name, held in objects.items():
        state = checkpoint["objects"].get(name)
        if state is None:
            missed += [f"the checkpoint holds no {name}"] * isinstance(held, nn.Module | Optimizer)
        elif isinstance(held, Optimizer):
            groups = checkpoint.get("param_groups", {}).get(name, [])
            if not _load_optimizer(held, state, [list(map(parameters.get, group)) for group in groups]):
                missed.append(f"the training had given {name} other parameters, so that starts afresh")
        elif state:  # A GradScaler saves nothing on the CPU, and refuses to load that on a GPU.
            try:
                held.load_state_dict(state)
            except (RuntimeError, ValueError, KeyError) as failure:
                raise UsageError(
                    f"The checkpoint's {name} does not fit this training's ({failure}). If a handler changes it in "
                    "mid-training, build it that way from the start. To start anew, move the folder `resume` away."
                ) from failure
    return missed


def parameters_of(objects: Mapping[str, Any]) -> dict[str, nn.Parameter]:
    modules = named(objects, nn.Module).items()
    return {f"{name}.{key}": parameter for name, module in modules for key, parameter in module.named_parameters()}


def _load_optimizer(optimizer: Optimizer, state: dict[str, Any], groups: list[list[Any]]) -> bool:
    for added in groups[len(optimizer.param_groups) :]:
        if all(parameter is not None for parameter in added):
            optimizer.add_param_group({"params": added})
    if "param_groups" in state:
        if [len(each["params"]) for each in state["param_groups"]] != [
            len(g["params"]) for g in optimizer.param_groups
        ]:
            return False
        for saved, own in zip(state["param_groups"], optimizer.param_groups, strict=True):
            saved.update({key: own[key] for key in KERNEL_CHOICES if key in own})
    optimizer.load_state_dict(state)
    return True


class _BestScore:
    """An engine's last metrics, and MONAI's record of its best."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def state_dict(self) -> dict[str, Any]:
        state = vars(self.engine.state)
        return {name: state[name] for name in ("metrics", "best_metric", "best_metric_epoch") if name in state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self.engine.state).update(state)
