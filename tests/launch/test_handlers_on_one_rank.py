"""A handler that only rank 0 has either works, or is named."""

import os
import signal
import traceback

import ignite.distributed as idist
import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from monai.handlers import CheckpointSaver

from monai_ddp_ext import AutoDDP
from monai_ddp_ext.diagnose.job.frames import Frame
from monai_ddp_ext.diagnose.job.handler_frames import communicating_handlers
from tests.handlers.ranks import on_ranks
from tests.launch.commands import running

pytestmark = pytest.mark.end_to_end
extended = pytest.mark.extended


def test_a_saver_on_rank_0_only_hangs_the_stock_stack_and_trains_here(tmp_path):
    def train(wrap, seconds):
        rank = dist.get_rank()
        os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2", WORLD_SIZE="2")  # as torchrun sets them
        network = wrap(torch.nn.Linear(1, 1))
        trainer = Engine(lambda *_: network(torch.ones(1)).backward())
        if rank == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(seconds)
            CheckpointSaver(str(tmp_path), {"network": network}, save_interval=1).attach(trainer)
            signal.alarm(0)
        trainer.run([0])
        return idist.get_nproc_per_node(), idist.get_nnodes(), idist.get_node_rank()

    stock = on_ranks(2, train, torch.nn.parallel.DistributedDataParallel, 1)
    assert stock[0] is None and isinstance(stock[1], Exception) and not list(tmp_path.iterdir())
    assert on_ranks(2, train, AutoDDP, 60) == [(2, 1, 0)] * 2 and len(list(tmp_path.glob("*.pt"))) == 1


def test_a_supervised_script_needs_no_auto_ddp_for_that_nor_ignite_on_the_other_ranks(attempts):
    body = """
        if rank == 0:
            from ignite.handlers import DiskSaver
            DiskSaver("saved")({}, "model.pt")
        dist.barrier()
        assert ("ignite" in sys.modules) == (rank == 0)
        dist.destroy_process_group()
    """
    assert attempts(body, group=True, hang_timeout=5) is None
    assert (attempts.job.state_dir / "saved" / "model.pt").exists()


MONAI = """
import threading, torch, torch.distributed as dist
from ignite.engine import Events
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import MeanSquaredError, MetricsSaver, ValidationHandler, from_engine
dist.init_process_group("gloo")
data = torch.utils.data.DataLoader([{"image": torch.ones(2), "label": torch.ones(1)}] * 2)
def train(saves, validates=True, epochs=2, first=None):
    network = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    metrics = {"error": MeanSquaredError(output_transform=from_engine(["pred", "label"]))}
    saver = MetricsSaver("metrics", batch_transform=lambda _: [{"filename_or_obj": "case"}])
    evaluator = SupervisedEvaluator("cpu", data, network.module, key_val_metric=metrics)
    if first: evaluator.add_event_handler(Events.EPOCH_COMPLETED, first)
    if saves: saver.attach(evaluator)
    handlers, optimizer = [ValidationHandler(1, evaluator)] * validates, torch.optim.SGD(network.parameters(), 0.1)
    SupervisedTrainer("cpu", epochs, data, network, optimizer, torch.nn.MSELoss(), train_handlers=handlers).run()
"""


@extended
@pytest.mark.parametrize(
    ("call", "named", "other"),
    [
        ("train(saves=rank == 0)", "MetricsSaver", "waits in another call"),
        ("train(saves=rank == 0, epochs=1)", "MetricsSaver", "has ended without making it"),
        ("train(saves=False, validates=rank == 0)", "Metric, under ValidationHandler,", "waits in another call"),
    ],
)
def test_monais_handler_is_named(attempts, call, named, other):
    verdict = attempts(MONAI + call, hang_timeout=5)
    assert (verdict.cause, verdict.rank, verdict.transient) == ("collective_mismatch", 0, False)
    assert verdict.evidence.startswith(named) and f"on worker 0 only.\nWorker 1 {other}" in verdict.evidence


@extended
def test_a_handler_that_every_rank_has_is_not_blamed_for_a_rank_that_is_stuck(attempts):
    verdict = attempts(MONAI + "train(saves=True, first=lambda: rank and threading.Event().wait())", hang_timeout=5)
    assert (verdict.cause, verdict.rank) == ("hang", 1)


OWN_HANDLER = """
import datetime, torch, torch.distributed as dist
from ignite.engine import Engine, Events
dist.init_process_group("gloo")
limit = datetime.timedelta(seconds=LIMIT)
steps, scores = dist.new_group(timeout=limit), dist.new_group(timeout=limit)
class ScoreLogger:
    def __call__(self, engine): dist.all_reduce(torch.ones(1), group=scores)
trainer = Engine(lambda *_: dist.all_reduce(torch.ones(1), group=steps))
if rank == 1: trainer.add_event_handler(Events.EPOCH_COMPLETED, ScoreLogger())
dist.barrier()
trainer.run([0], max_epochs=2)
"""


@pytest.mark.parametrize(
    ("limit", "timeout"), [(600, 1), pytest.param(5, "off", marks=extended)], ids=["our limit", "the group's timeout"]
)
def test_a_scripts_own_handler_is_named(attempts, limit, timeout):
    verdict = attempts(OWN_HANDLER.replace("LIMIT", str(limit)), hang_timeout=timeout)
    assert (verdict.cause, verdict.rank) == ("collective_mismatch", 1)
    assert verdict.evidence.startswith("ScoreLogger makes a collective call on worker 1 only.\nWorker 0 wait")


@extended
@pytest.mark.parametrize(("in_handler", "in_step"), [(2, 200), (200, 2)], ids=["it aborts", "the other aborts"])
def test_a_handler_is_named_when_gloo_aborts_on_the_size_of_a_message(attempts, in_handler, in_step):
    body = f"""
        from ignite.engine import Engine, Events
        def gather(size): dist.all_gather([torch.ones(size), torch.ones(size)], torch.ones(size))
        def log_scores(): gather({in_handler}), gather({in_handler})  # The first can return on the other's data.
        trainer = Engine(lambda *_: gather({in_step}))
        if rank == 0: trainer.add_event_handler(Events.EPOCH_COMPLETED, log_scores)
        trainer.run([0], max_epochs=3)
    """
    verdict = attempts(body, group=True, hang_timeout=30)
    assert -signal.SIGABRT in [record.exit_code for record in attempts.outcome.records]
    assert (verdict.cause, verdict.rank) == ("collective_mismatch", 0), verdict.evidence
    assert verdict.evidence.startswith("log_scores makes a collective call on worker 0 only.\nWorker 1 wait")


def test_handlers_are_read_from_real_stacks_and_a_step_is_none():
    found = []

    def gather(*_):
        stack = [Frame(each.filename, each.lineno, each.name) for each in traceback.extract_stack()]
        found.append(communicating_handlers([*stack, Frame(dist.distributed_c10d.__file__, 1, "all_gather")]))

    def validate():
        evaluator.run([0])

    trainer, evaluator = Engine(gather), Engine(gather)
    trainer.add_event_handler(Events.EPOCH_COMPLETED(every=1), validate)
    evaluator.add_event_handler(Events.ITERATION_COMPLETED(every=1), gather)
    trainer.run([0])
    assert found == [[], [], ["validate", "gather"]]


PAIRED = """
import time, torch, torch.distributed as dist
from ignite.engine import Engine, Events
from monai.utils import string_list_all_gather, evenly_divisible_all_gather
dist.init_process_group("gloo")

class NameSaver:
    def __call__(self):
        string_list_all_gather(["a"])

engine = Engine(lambda *_: None)
if dist.get_rank() == 0:
    engine.add_event_handler(Events.COMPLETED, NameSaver())
engine.run([0])
evenly_divisible_all_gather(torch.tensor([1000]))
time.sleep(600)
"""


@pytest.mark.extended
def test_a_handler_is_named_when_its_call_pairs_up_with_another(tmp_path):
    (tmp_path / "paired.py").write_text(PAIRED)
    with running(tmp_path, "--nproc-per-node=2", tmp_path / "paired.py") as run:
        _, report, output = run.ended()
    assert "byte must be in range" in output and report["cause"] == "collective_mismatch"
    assert report["evidence"].startswith("NameSaver makes a collective call on worker 0 only.")
