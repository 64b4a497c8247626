"""Validation on shards of unequal length, of which some may be empty."""

from typing import Any

import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from ignite.metrics import Metric
from monai.metrics import Cumulative
from torch.nn.parallel import DistributedDataParallel

from monai_ddp_ext import collectives
from monai_ddp_ext.compat import ignite as ignite_compat
from monai_ddp_ext.compat import monai as monai_compat
from monai_ddp_ext.events import add_first, attached


class ExactValidation:
    """Gives every rank rank 0's buffers, and lets a rank without a case take part in the metrics' collectives.

    Attach it on every rank at the same point, as attaching is a collective.
    """

    def attach(self, evaluator: Engine) -> None:
        if collectives.size() == 1 or attached([evaluator], ExactValidation):
            return
        add_first(evaluator, Events.STARTED, self._share_buffers)
        idle = collectives.all_gather_object(evaluator.state.epoch_length == 0)
        if all(idle):
            return
        if any(idle):
            for metric in attached([evaluator], Metric):
                ignite_compat.METRIC.require(metric)
                if isinstance(getattr(metric, "metric_fn", None), Cumulative):
                    monai_compat.METRIC.require(metric.metric_fn)
            add_first(evaluator, Events.EPOCH_COMPLETED, _prepare_metrics)
        if idle[collectives.rank()]:
            # MONAI returns at once from an empty run, and the other ranks would wait for this one.
            evaluator.run = lambda global_epoch=1: run_without_cases(evaluator, global_epoch)

    def _share_buffers(self, evaluator: Engine) -> None:
        network = getattr(evaluator, "network", None)
        if isinstance(network, DistributedDataParallel):
            for name, buffer in network.module.named_buffers():
                if name not in network.parameters_to_ignore:
                    shared = buffer.contiguous()
                    dist.broadcast(shared, group=network.process_group, src=0)
                    buffer.copy_(shared)
            # Or torch would broadcast them again in the next forward, which a rank without a case never makes.
            network.require_forward_param_sync = False


def run_without_cases(evaluator: Engine, epoch: int) -> None:
    evaluator.state.epoch = evaluator.state.max_epochs = epoch
    for event in (Events.STARTED, Events.EPOCH_STARTED, Events.EPOCH_COMPLETED, Events.COMPLETED):
        evaluator.fire_event(event)


def _prepare_metrics(evaluator: Engine) -> None:
    for metric in attached([evaluator], Metric):
        cumulative = getattr(metric, "metric_fn", None)
        if isinstance(cumulative, Cumulative):
            _gather(cumulative, evaluator.state.device)
        else:
            _shape_like_peers(metric, idle=evaluator.state.epoch_length == 0)


def _gather(metric: Cumulative, device: torch.device) -> None:
    """Do MONAI's gather for it: with nothing in its buffers, it would not take part."""
    shards = collectives.all_gather_object([torch.stack(buffer).cpu() for buffer in metric._buffers or []])
    metric._synced_tensors = [torch.cat(parts).to(device) for parts in zip(*filter(None, shards), strict=True)]
    metric._synced = True


def _shape_like_peers(metric: Metric, idle: bool) -> None:
    """Ignite's metrics add up the ranks' totals, and learn their shape from the first case."""
    keys = ignite_compat.metric_totals(metric)
    totals = None if idle else {key: _nothing_like(getattr(metric, key)) for key in keys}
    blank = next(shard for shard in collectives.all_gather_object(totals) if shard is not None)
    if idle:
        for key, value in blank.items():
            if value is not None:
                setattr(metric, key, value.to(metric._device) if isinstance(value, torch.Tensor) else value)


def _nothing_like(total: Any) -> Any:
    if isinstance(total, torch.Tensor):
        return torch.zeros_like(total, device="cpu")
    if isinstance(total, list) and total and isinstance(total[0], torch.Tensor):
        return [total[0][:0].cpu()]
    return total if isinstance(total, bool | str) else None
