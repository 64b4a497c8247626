import json
import logging
import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine, Events
from monai import data, transforms
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import CheckpointLoader, CheckpointSaver, EarlyStopHandler, LrScheduleHandler, ValidationHandler

from monai_ddp_ext import AutoDDP, collectives
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.handlers import ResilienceHandler
from tests.handlers.ranks import on_ranks

pytestmark = pytest.mark.end_to_end

EPOCHS = 5


class Crash(Exception):
    pass


def build(folder, *, ours=True, dataset=data.Dataset, loader=data.DataLoader, scores=None, patience=99, **changes):
    """A small training that draws on every generator. Validation in epoch n scores `scores[n - 1]`."""
    settings = {"cases": 6, "lr": 0.05, "epochs": EPOCHS, "loader_workers": 0, **changes}
    torch.manual_seed(0)
    layers = [torch.nn.Conv1d(1, 3, 1), torch.nn.BatchNorm1d(3), torch.nn.Dropout(0.3), torch.nn.Conv1d(3, 1, 1)]
    network = torch.nn.Sequential(*layers)
    cases = [
        {"name": f"c{n}", "image": torch.randn(1, 8), "label": torch.randn(1, 8)} for n in range(settings["cases"])
    ]
    noise = transforms.Compose([transforms.RandGaussianNoised("image", prob=0.7)])
    shard = dataset(cases[collectives.rank() :: collectives.size()], noise)
    optimizer = torch.optim.Adam(network.parameters(), lr=settings["lr"])
    wrapped = AutoDDP(network) if dist.is_initialized() else network

    evaluator = SupervisedEvaluator("cpu", data.DataLoader(data.Dataset(cases[:1])), wrapped, decollate=False)
    evaluator.state.key_metric_name = "score"

    @evaluator.on(Events.EPOCH_COMPLETED)
    def score():
        evaluator.state.metrics["score"] = (scores or range(99))[evaluator.state.epoch - 1]

    stopper = EarlyStopHandler(patience, lambda engine: engine.state.metrics["score"])
    if collectives.rank() == 0:
        stopper.attach(evaluator)
        CheckpointSaver(folder, {"net": network}, save_key_metric=True, key_metric_filename="best.pt").attach(evaluator)
    # First in the list, where a bundle's config might name it: it must still save last.
    handlers = [ResilienceHandler(folder)] if ours else []
    handlers += [LrScheduleHandler(torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)), ValidationHandler(1, evaluator)]
    if (Path(folder) / "best.pt").exists():
        handlers.append(CheckpointLoader(Path(folder) / "best.pt", {"net": network}))
    trainer = SupervisedTrainer(
        "cpu",
        settings["epochs"],
        loader(shard, batch_size=2, shuffle=True, num_workers=settings["loader_workers"]),
        wrapped,
        optimizer,
        torch.nn.MSELoss(),
        train_handlers=handlers,
        decollate=False,
    )
    stopper.set_trainer(trainer)
    trainer.evaluator, trainer.epochs_run = evaluator, []
    trainer.add_event_handler(Events.EPOCH_STARTED, lambda: trainer.epochs_run.append(trainer.state.epoch))
    return trainer


def weights(trainer):
    return torch.cat([tensor.flatten().double() for tensor in trainer.network.state_dict().values()]).tolist()


def finish(trainer):
    trainer.run()
    return weights(trainer)


def crash(trainer, epoch, event=Events.ITERATION_COMPLETED, engine=None):
    def fail():
        if trainer.state.epoch == epoch:
            raise Crash

    (engine or trainer).add_event_handler(event, fail)
    with pytest.raises(Crash):
        trainer.run()


def best(folder):
    return (folder / "best.pt").read_bytes()


def best_weights(folder):
    return [tensor.tolist() for tensor in torch.load(folder / "best.pt").values()]


@pytest.mark.filterwarnings("ignore:cache_num")
@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"dataset": data.CacheDataset, "loader": data.ThreadDataLoader},
        {"dataset": data.SmartCacheDataset},
        {"loader_workers": 2},
    ],
    ids=["plain", "cache_and_thread", "smart_cache", "loader_workers"],
)
def test_a_training_that_crashed_twice_ends_as_one_left_alone(tmp_path, kind):
    alone = finish(build(tmp_path / "alone", **kind))
    first = build(tmp_path / "crashed", **kind)
    crash(first, 1, Events.COMPLETED, first.evaluator)  # A best model is saved, and epoch 1 is not.
    crash(build(tmp_path / "crashed", **kind), 4)
    last = build(tmp_path / "crashed", **kind)
    assert finish(last) == alone
    assert last.epochs_run == [4, 5]
    assert best_weights(tmp_path / "crashed") == best_weights(tmp_path / "alone")


@pytest.mark.parametrize("ours", [False, True])
def test_a_restart_keeps_the_best_model_where_stock_replaces_it(tmp_path, ours):
    first = build(tmp_path, ours=ours, scores=[0.1, 0.9])
    crash(first, 2, Events.COMPLETED, first.evaluator)
    before = best(tmp_path)
    finish(build(tmp_path, ours=ours, scores=[0.1, 0.5, 0.6, 0.7, 0.8]))  # As on a GPU, the replay differs.
    assert (best(tmp_path) == before) is ours


@pytest.mark.parametrize("ours", [False, True])
def test_a_failed_save_keeps_the_best_model_where_stock_deletes_it(tmp_path, ours):
    trainer = build(tmp_path, ours=ours)
    saved = []

    @trainer.on(Events.EPOCH_STARTED(once=2))
    def spoil():
        saved.append(best(tmp_path))
        trainer.network._register_state_dict_hook(lambda _, state, *rest: state.update(bad=(n for n in ())))

    with pytest.raises(TypeError, match="pickle"):
        trainer.run()
    assert (best(tmp_path) == saved[0]) is ours


@pytest.mark.parametrize("damage", ["cut", "empty", "one_bit"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, damage):
    alone = finish(build(tmp_path / "alone"))
    crash(build(tmp_path), 4)
    newest = tmp_path / "resume" / "epoch_000003.pt"
    content = bytearray(newest.read_bytes())
    content[content.index(b"fingerprint")] ^= 1
    damaged = {"cut": newest.read_bytes()[:-40], "empty": b"", "one_bit": bytes(content)}[damage]
    newest.write_bytes(damaged)
    trainer = build(tmp_path)
    assert finish(trainer) == alone
    assert trainer.epochs_run == [3, 4, 5]
    assert [path.read_bytes() for path in newest.parent.glob("*.damaged*")] == [damaged]


def test_patience_runs_on_through_a_restart(tmp_path):
    scores = [0.5, 0.4, 0.4, 0.4, 0.4]
    crash(build(tmp_path, scores=scores, patience=2), 3)
    trainer = build(tmp_path, scores=scores, patience=2)
    crash(trainer, 3, Events.TERMINATE)
    assert trainer.epochs_run == [3]
    stopped = build(tmp_path, scores=scores, patience=2)
    stopped.run()
    assert stopped.epochs_run == []


@pytest.mark.parametrize(
    ("change", "fact"), [({"lr": 0.01}, "optimizer"), ({"cases": 4}, "cases"), ({"epochs": 4}, "number of epochs")]
)
def test_another_training_does_not_resume(tmp_path, caplog, change, fact):
    crash(build(tmp_path), 3)
    trainer = build(tmp_path, **change)
    trainer.run()
    assert trainer.epochs_run[0] == 1
    assert f"its {fact} changed" in caplog.text
    assert (tmp_path / "resume.previous" / "epoch_000002.pt").exists()


def test_a_finished_training_is_not_resumed(tmp_path):
    finish(build(tmp_path))
    again = build(tmp_path)
    again.run()
    assert again.epochs_run == [1, 2, 3, 4, 5]
    assert len(list(tmp_path.glob("resume*/*.pt"))) == 2


def test_nan_weights_are_neither_validated_nor_saved(tmp_path):
    trainer = build(tmp_path)
    trainer.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: trainer.network[0].bias.data.fill_(torch.nan))
    with pytest.raises(FloatingPointError, match="NaN in epoch 2"):
        trainer.run()
    assert all(tensor.isfinite().all() for tensor in torch.load(tmp_path / "best.pt").values())
    assert not (tmp_path / "resume" / "epoch_000002.pt").exists()


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "training.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(UsageError, match="format 3"):
        build(tmp_path).run()


def test_a_plain_ignite_engine_saves_what_it_is_given(tmp_path):
    def plain(state):
        network = torch.nn.Linear(1, 1)
        torch.nn.init.zeros_(network.bias)
        engine = Engine(lambda _, batch: network.bias.data.add_(batch))
        ResilienceHandler(tmp_path, state={"net": network} if state else None).attach(engine)
        return engine, network

    with pytest.raises(UsageError, match="found no network"):
        plain(state=False)[0].run([1, 2], max_epochs=3)
    engine, _ = plain(state=True)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=5), lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.run([1, 2], max_epochs=3)
    engine, network = plain(state=True)
    engine.run([10, 20], max_epochs=3)
    assert network.bias.item() == 36
    with pytest.raises(UsageError, match="cannot be saved"):
        ResilienceHandler(tmp_path, state={"step": 3})


def killed_in(folder, epoch):
    trainer = build(folder, cases=12)
    if collectives.rank() == 1:
        trainer.add_event_handler(Events.EPOCH_STARTED(once=epoch), lambda: os.kill(os.getpid(), signal.SIGKILL))
    return finish(trainer)


def test_two_workers_resume_exactly(tmp_path):
    alone = on_ranks(2, killed_in, tmp_path / "alone", 99)
    assert on_ranks(2, killed_in, tmp_path, 3)[1] is None
    assert on_ranks(2, killed_in, tmp_path, 99) == alone
    assert alone[0] == alone[1]


def test_another_worker_count_resumes_and_says_that_it_is_not_exact(tmp_path, caplog):
    on_ranks(2, killed_in, tmp_path, 3)
    trainer = build(tmp_path, cases=12)
    with caplog.at_level(logging.WARNING):
        trainer.run()
    assert trainer.epochs_run[0] in (2, 3)  # Rank 1 may have died before rank 0 had saved.
    assert trainer.epochs_run[-1] == EPOCHS
    assert "not exact" in caplog.text


@pytest.mark.parametrize("ours", [False, True])
def test_early_stopping_on_rank_0_ends_every_rank(tmp_path, ours):
    def train():
        trainer = build(tmp_path, ours=ours, cases=8, scores=[0.5, 0.4, 0.4, 0.4, 0.4], patience=1)
        trainer.run()
        return trainer.epochs_run

    first, second = on_ranks(2, train)
    assert first == [1, 2]
    assert second == [1, 2] if ours else isinstance(second, RuntimeError)
