"""What an evaluator gets when it runs without a trainer."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ignite.engine import Events
from monai.engines.workflow import Workflow
from monai.handlers import CheckpointLoader

from monai_ddp_ext.events import attached
from monai_ddp_ext.handlers.progress import send_score
from monai_ddp_ext.instrument.engines import finish_building, shard_evaluator
from monai_ddp_ext.launch import heartbeat
from monai_ddp_ext.status import progress
from monai_ddp_ext.training.context import WorkerContext


def instrument_evaluation(evaluator: Workflow, context: WorkerContext, handlers: Iterable[Any] = ()) -> None:
    """Each case is evaluated on one rank, and gathered in the order of one process. Every rank must call this."""
    shard_evaluator(evaluator, in_order=True)
    finish_building(evaluator, handlers)
    for loader in attached([evaluator], CheckpointLoader):
        loader.map_location = "cpu"  # Not the GPU that saved it.
    evaluator.add_event_handler(Events.STARTED, _start)
    evaluator.add_event_handler(Events.ITERATION_COMPLETED, _end_step)
    evaluator.add_event_handler(Events.COMPLETED, send_score)
    # Under a name of its own, or the checkpoints of a training in the same folder would count as having served.
    own = replace(context, state_dir=context.state_dir / "evaluation")
    evaluator.add_event_handler(Events.COMPLETED, lambda: own.finish("completed", is_writer=False))


def _start(evaluator: Workflow) -> None:
    progress.begin(1, 0, is_resumed=False)
    progress.start_epoch(1, 0, evaluator.state.epoch_length)
    heartbeat("validate")
    progress.start_clock()


def _end_step() -> None:
    heartbeat("validate")
    progress.end_step()
