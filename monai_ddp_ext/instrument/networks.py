"""Averaging the gradients of a trainer whose config wraps no network, or not all of them."""

from typing import Any

from ignite.engine import Engine, Events
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from monai_ddp_ext.checkpoint.state import held_by
from monai_ddp_ext.compat import monai as monai_compat
from monai_ddp_ext.compat import torch as torch_compat
from monai_ddp_ext.ddp import AutoDDP
from monai_ddp_ext.errors import UsageError


def wrap_networks(trainer: Engine, evaluators: list[Engine], mode: str) -> None:
    """Put an `AutoDDP` around each module of the trainer that its optimizers train. The config keeps the bare ones."""
    monai_compat.TRAINER.require()
    held = held_by(trainer)
    optimizers = [value for value in held.values() if isinstance(value, Optimizer)]
    bare = {id(weights): weights for each in optimizers for group in each.param_groups for weights in group["params"]}
    modules = {name: value for name, value in held.items() if isinstance(value, nn.Module)}
    wrapped = [
        part for each in modules.values() for part in each.modules() if isinstance(part, DistributedDataParallel)
    ]
    if not optimizers and not wrapped:
        raise UsageError(
            f"{type(trainer).__name__} has no attribute that is an optimizer, so there is no telling which networks it "
            "trains. Train on one worker, or wrap them in DistributedDataParallel in the config."
        )
    covered = {id(weights) for wrapper in wrapped for weights in wrapper.parameters()}
    for name, module in sorted(modules.items(), key=lambda item: len(list(item[1].parameters()))):
        own = set(map(id, module.parameters()))
        if not own & bare.keys() - covered:
            continue
        wrapper = AutoDDP(module, mode=mode)
        covered |= own
        if name == "network" and type(trainer)._iteration is SupervisedTrainer._iteration:
            for engine in (trainer, *(each for each in evaluators if type(each) is SupervisedEvaluator)):
                if engine.network is module:
                    engine.network = wrapper
        else:
            _reroute(module, wrapper)
            trainer.add_event_handler(Events.ITERATION_COMPLETED, _check_rerouted, name, wrapper)
    if left := [weights for key, weights in bare.items() if key not in covered and weights.requires_grad]:
        raise UsageError(
            f"The optimizer trains {len(left)} parameter(s) that are in no network of the trainer, so the workers "
            "could not average their gradients. Move them into the network, or train on one worker."
        )


def _reroute(module: nn.Module, wrapper: AutoDDP) -> None:
    """Send calls of the bare module through its wrapper, as when a GAN's loss function holds the discriminator."""
    torch_compat.REROUTING.require()
    direct = module._compiled_call_impl  # What `__call__` calls, if set. Copies and pickles leave it out.

    def through_wrapper(*args: Any, **kwargs: Any) -> Any:
        module._compiled_call_impl = direct
        try:
            return wrapper(*args, **kwargs)
        finally:
            module._compiled_call_impl = through_wrapper

    module._compiled_call_impl = through_wrapper


def _check_rerouted(trainer: Engine, name: str, wrapper: AutoDDP) -> None:
    if wrapper.decision is None and any(weights.grad is not None for weights in wrapper.parameters()):
        raise UsageError(
            f"{type(trainer).__name__} trains its {name} without calling it as a whole, so the workers cannot average "
            "its gradients. Train on one worker."
        )
