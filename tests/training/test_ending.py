"""Only the last epoch or an early stop completes a training, NaN fails it, and one job has the folder."""

import json
import multiprocessing

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import EarlyStopping, TerminateOnNan, TimeLimit
from monai.handlers import CheckpointSaver
from torch import nn

from monai_ddp_ext import collectives, lock
from monai_ddp_ext.diagnose.causes import classify
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.handlers import MLFlowHandler, ResilienceHandler
from tests.handlers.ranks import on_ranks
from tests.training.toy import build, first_epoch

pytestmark = pytest.mark.end_to_end


def status(folder):
    return json.loads((folder / "training.json").read_text())["status"]


def limit_time(trainer, epoch, event=Events.ITERATION_COMPLETED):
    limit = TimeLimit(3600)
    trainer.add_event_handler(event, limit)
    trainer.add_event_handler(Events.EPOCH_STARTED(once=epoch), lambda: setattr(limit, "limit_sec", -1))
    return trainer


@pytest.mark.parametrize(("event", "next_epoch"), [(Events.ITERATION_COMPLETED, 3), (Events.EPOCH_COMPLETED, 4)])
@pytest.mark.parametrize("ours", [False, True])
def test_a_time_limit_interrupts_and_the_next_job_keeps_the_best_model(tmp_path, caplog, event, next_epoch, ours):
    def job(limit, scores):
        network = nn.Linear(1, 1)
        trainer, epochs = Engine(lambda *_: None), []

        @trainer.on(Events.EPOCH_COMPLETED)
        def score():
            epochs.append(trainer.state.epoch)
            network.bias.data[0] = trainer.state.metrics["dice"] = scores / trainer.state.epoch

        saver = {"save_key_metric": True, "key_metric_name": "dice", "key_metric_filename": "best.pt"}
        CheckpointSaver(tmp_path, {"net": network}, **saver).attach(trainer)
        if ours:
            ResilienceHandler(tmp_path, state={"network": network}).attach(trainer)
        limit_time(trainer, limit, event).run(range(2), max_epochs=6)
        return epochs[0], torch.load(tmp_path / "best.pt")["bias"].item()

    assert job(3, 1.0) == (1, 1.0)
    where = "after epoch 3" if event == Events.EPOCH_COMPLETED else "after step 1 of 2 in epoch 3"
    assert not ours or (status(tmp_path) == "interrupted" and f"go on {where}" in caplog.text)
    assert job(99, 0.5) == ((next_epoch, 1.0) if ours else (1, 0.5))
    assert not ours or status(tmp_path) == "completed"


def test_a_plain_list_of_batches_goes_on_at_the_next(tmp_path):
    def job(limit):
        seen = []
        trainer = Engine(lambda _, batch: seen.append(batch))
        ResilienceHandler(tmp_path, state={"network": nn.Linear(1, 1)}).attach(trainer)
        limit_time(trainer, limit).run(list("abc"), max_epochs=3)
        return "".join(seen)

    assert [job(2), job(99)] == ["abca", "bcabc"]


def test_a_time_limit_after_the_last_epoch_completes(tmp_path):
    limit_time(build(tmp_path), 6, Events.EPOCH_COMPLETED).run()
    assert status(tmp_path) == "completed"


def test_a_time_limit_on_one_rank_ends_all_in_the_same_step(tmp_path):
    def train():
        trainer = limit_time(build(tmp_path), 3 if collectives.rank() else 99)
        trainer.run()
        return trainer.state.iteration

    assert on_ranks(2, train, seconds=20) == [5, 5]
    assert status(tmp_path) == "interrupted"


def test_an_early_stopper_completes_even_on_an_engine_that_the_handler_does_not_know(tmp_path):
    trainer, evaluator = build(tmp_path), Engine(lambda *_: None)
    evaluator.add_event_handler(Events.COMPLETED, EarlyStopping(2, lambda _: 0.5, trainer))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
    trainer.run()
    assert trainer.epochs_run == [1, 2, 3] and status(tmp_path) == "completed"
    assert first_epoch(build(tmp_path)) == 1


def test_an_interrupted_mlflow_run_is_killed_and_then_continued(tmp_path):
    def job(limit):
        trainer = limit_time(build(tmp_path), limit)
        tracking = MLFlowHandler(f"sqlite:///{tmp_path}/mlflow.db", iteration_log=False, close_on_complete=True)
        tracking.attach(trainer)
        trainer.run()
        return [run.info.status for run in tracking.client.search_runs([tracking.experiment.experiment_id])]

    assert [job(3), job(99)] == [["KILLED"], ["FINISHED"]]


def scaled_training(folder, spoils, norm=nn.Identity, epochs=8, scale=2.0**16, nan_guard=False):
    """Five steps an epoch under a GradScaler. `spoils(step)` is what to multiply that step's image by."""
    network = nn.Sequential(nn.Linear(4, 4), norm(4), nn.Linear(4, 1))
    optimizer, scaler = torch.optim.Adam(network.parameters()), torch.amp.GradScaler("cpu", init_scale=scale)

    def step(engine, _):
        optimizer.zero_grad()
        loss = network(torch.randn(4, 4) * spoils(engine.state.iteration)).square().mean()
        scaler.scale(loss * 1e4).backward()
        scaler.step(optimizer)
        scaler.update()
        return {"loss": loss.item()}

    trainer = Engine(step)
    if nan_guard:
        trainer.add_event_handler(Events.ITERATION_COMPLETED, TerminateOnNan())
    CheckpointSaver(folder, {"net": network}, save_final=True, save_interval=1, epoch_level=False).attach(trainer)
    ResilienceHandler(folder, state={"network": network, "optimizer": optimizer, "scaler": scaler}).attach(trainer)
    return trainer.run(range(5), max_epochs=epochs)


def holds_nan(content):
    if isinstance(content, dict):
        return any(map(holds_nan, content.values()))
    return isinstance(content, torch.Tensor) and bool(content.isnan().any())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"spoils": lambda step: torch.nan if step == 7 else 1, "norm": nn.BatchNorm1d}, r"1\.running_mean.* epoch 2"),
        ({"spoils": lambda step: torch.nan if step > 5 else 1}, "skipped the last 5 steps by epoch 2"),
        ({"spoils": lambda step: torch.nan if step == 7 else 1, "nan_guard": True}, "TerminateOnNan ended .* epoch 2"),
    ],
    ids=["in a buffer", "every step skipped", "TerminateOnNan"],
)
def test_nan_under_a_scaler_is_a_failure_and_is_never_saved(tmp_path, arguments, message):
    with pytest.raises(FloatingPointError, match=message) as caught:
        scaled_training(tmp_path, **arguments)
    assert classify(f"FloatingPointError: {caught.value}").name == "non_finite_loss"
    saved = [torch.load(file, weights_only=False) for file in tmp_path.rglob("*.pt")]
    assert len(saved) > 6 and not any(map(holds_nan, saved))
    assert status(tmp_path) == "running"


def test_a_scalers_ordinary_skipped_steps_are_fine(tmp_path):
    """Its first epochs are all skipped, while the scale comes down. Later, one batch is NaN."""
    assert scaled_training(tmp_path, lambda step: torch.nan if step == 35 else 1, scale=2.0**127).epoch == 8
    assert status(tmp_path) == "completed"


def test_a_buffer_that_is_nan_on_purpose_is_fine(tmp_path):
    def network():
        layer = nn.Linear(2, 2)
        layer.register_buffer("unset", torch.tensor(torch.nan))
        return layer

    build(tmp_path, network=network).run()
    assert status(tmp_path) == "completed"


def test_a_second_job_is_refused_on_every_rank_and_a_killed_one_frees_the_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_SECONDS", 0.1)
    context = multiprocessing.get_context("fork")
    in_epoch_4 = context.Event()

    def first_job():
        trainer = build(tmp_path)
        trainer.add_event_handler(Events.EPOCH_STARTED(once=4), lambda: (in_epoch_4.set(), context.Event().wait()))
        trainer.run()

    def second_job():
        with pytest.raises(UsageError, match="Another training is using"):
            build(tmp_path, epochs=9).run()
        return "refused"

    first = context.Process(target=first_job)
    first.start()
    try:
        assert in_epoch_4.wait(60)
        assert on_ranks(2, second_job) == ["refused"] * 2
    finally:
        first.kill()
        first.join()
    assert first_epoch(build(tmp_path)) == 4
