"""A resume is exact, or says why not."""

import os

import pytest
import torch
from ignite.engine import Events
from ignite.handlers import EMAHandler
from monai.data import DataLoader
from monai.engines import SupervisedEvaluator
from monai.handlers import ValidationHandler
from torch import nn

from monai_ddp_ext import AutoDDP, collectives
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.handlers import ResilienceHandler
from tests.handlers.ranks import on_ranks
from tests.training.toy import build, crash, first_epoch, numbered

pytestmark = pytest.mark.end_to_end

AT_2 = Events.EPOCH_STARTED(once=2)


def unfreezing(folder):
    trainer = build(folder)
    trainer.network[0].requires_grad_(False)
    trainer.add_event_handler(AT_2, lambda: trainer.network[0].requires_grad_(True))
    return trainer, trainer.network


def adding_a_group(folder):
    trainer = build(folder, optimizer=lambda network: torch.optim.Adam(network[1].parameters(), 0.01))
    group = {"params": trainer.network[0].parameters(), "lr": 0.003}
    trainer.add_event_handler(AT_2, lambda: trainer.optimizer.add_param_group(group))
    return trainer, trainer.network


def averaging(folder):
    trainer = build(folder)
    ema = EMAHandler(trainer.network, 0.1)
    ema.attach(trainer)
    return trainer, ema.ema_model


@pytest.mark.parametrize("make", [unfreezing, adding_a_group, averaging])
def test_what_handlers_do_to_the_network_and_the_optimizer_is_resumed_exactly(tmp_path, caplog, make):
    whole, expected = make(tmp_path / "whole")
    whole.run()
    crash(make(tmp_path)[0])
    resumed, actual = make(tmp_path)
    assert first_epoch(resumed) == 4
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert "not exact" not in caplog.text


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda t: setattr(t.loss_function, "reduction", "sum"), "reduction from mean to sum) in mid-training"),
        (lambda t: setattr(t, "optimizer", torch.optim.SGD(t.network.parameters(), 0.1)), "optimizer was replaced"),
        (lambda t: t.optimizer.add_param_group({"params": nn.Parameter(torch.ones(1))}), "starts afresh"),
    ],
    ids=["loss", "optimizer", "foreign parameter"],
)
def test_an_inexact_resume_says_why(tmp_path, caplog, change, reason):
    first = build(tmp_path)
    first.add_event_handler(AT_2, change)
    crash(first)
    assert first_epoch(build(tmp_path)) == 4
    assert "This resume is not exact: " in caplog.text and reason in caplog.text


def test_a_layer_that_a_handler_added_is_refused_by_name_and_the_checkpoint_stays(tmp_path):
    first = build(tmp_path)
    first.add_event_handler(AT_2, lambda: first.network.append(nn.Linear(2, 2)))
    crash(first)
    with pytest.raises(UsageError, match=r"(?s)checkpoint's network does not fit.*2\.weight.*move the folder"):
        build(tmp_path).run()
    assert (tmp_path / "resume" / "epoch_000003.pt").exists()


def test_a_checkpoint_from_the_cpu_goes_on_with_a_scaler_and_other_kernels(tmp_path):
    def trainer(has_gpu):
        made = build(tmp_path, optimizer=lambda network: torch.optim.Adam(network.parameters(), foreach=has_gpu))
        made.state.scaler_in_use = torch.amp.GradScaler("cpu", enabled=has_gpu)
        return made

    with pytest.raises(RuntimeError, match="state dict is empty"):
        trainer(True).state.scaler_in_use.load_state_dict(trainer(False).state.scaler_in_use.state_dict())
    crash(trainer(False))
    resumed = trainer(True)
    assert first_epoch(resumed) == 4 and resumed.optimizer.param_groups[0]["foreach"]


def test_validation_on_rank_0_alone(tmp_path):
    def job(folder, crashes):
        trainer = build(folder, numbered(range(collectives.rank(), 16, 2)))
        trainer.network = AutoDDP(trainer.network)
        if collectives.rank() == 0:
            ValidationHandler(1, SupervisedEvaluator("cpu", DataLoader(numbered([1])), trainer.network)).attach(trainer)
        crash(trainer) if crashes else trainer.run()
        return trainer.epochs_run[0], [each.tolist() for each in trainer.network.parameters()]

    whole = on_ranks(2, job, tmp_path / "whole", False, seconds=20)
    on_ranks(2, job, tmp_path, True, seconds=20)
    assert on_ranks(2, job, tmp_path, False, seconds=20) == [(4, whole[0][1])] * 2


def test_a_restart_under_torchrun_always_resumes_but_not_a_later_training_of_the_same_script(tmp_path, caplog):
    def attempt(number, *cases):
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(number)
        trainers = [build(tmp_path, numbered(each)) for each in cases]
        for trainer in trainers[:-1]:
            trainer.run()
        crash(trainers[-1], 5)
        return [trainer.epochs_run[0] for trainer in trainers], "Seed what the script draws" in caplog.text

    assert on_ranks(1, attempt, 0, range(8)) == [([1], False)]
    assert on_ranks(1, attempt, 1, range(8, 16)) == [([5], True)]
    assert on_ranks(1, attempt, 0, range(4), range(4, 8))[0][0] == [1, 1]
    assert on_ranks(1, attempt, 1, range(4), range(4, 8))[0][0] == [1, 1]


def test_the_apps_own_handler_is_not_attached_twice(tmp_path):
    trainer = build(tmp_path / "first")
    ResilienceHandler(tmp_path / "second").attach(trainer)
    trainer.run()
    assert [path.name for path in tmp_path.iterdir()] == ["first"]
