"""A batch that is split gives the whole batch's gradient, or says why not."""

import pytest
import torch
from ignite.engine import Events
from monai.data import DataLoader, Dataset, MetaTensor
from monai.engines import SupervisedTrainer
from monai.handlers import MeanDice, from_engine
from monai.losses import DeepSupervisionLoss, DiceCELoss, DiceLoss
from monai.transforms import AsDiscreted
from torch import nn

from monai_ddp_ext import AutoDDP
from monai_ddp_ext.handlers import ResilienceHandler
from monai_ddp_ext.memory.worker import current
from monai_ddp_ext.memory.worker.trainer import in_less_memory
from tests.ddp.running import ranks

pytestmark = pytest.mark.end_to_end
SAME = "The result is the same, to rounding."
ONE_HOT = {"to_onehot_y": True, "softmax": True}


class Net(nn.Sequential):
    def __init__(self, norm=nn.InstanceNorm2d, heads=1):
        torch.manual_seed(0)
        super().__init__(nn.Conv2d(1, 4, 1), norm(4), nn.Conv2d(4, 3, 1))
        self.heads, self.largest = heads, 0

    def forward(self, image):
        self.largest = max(self.largest, len(image))
        output = super().forward(image)
        return output if self.heads == 1 else [output, output[..., ::2, ::2]]


def train(network, loss, first=0, state_dir=None, **settings):
    """In batches of 5 and 4 samples."""
    images = [torch.rand(1, 4, 4, generator=torch.Generator().manual_seed(first + n)) ** (n + 1) for n in range(9)]
    cases = [{"image": MetaTensor(x, meta={"case": n}), "label": (x * 3).floor()} for n, x in enumerate(images)]
    optimizer, losses = torch.optim.SGD(network.parameters(), 0.1), []
    trainer = SupervisedTrainer(
        "cpu", 2, DataLoader(Dataset(cases), batch_size=5), network, optimizer, loss, **settings
    )
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: losses.append(trainer.state.output[0]["loss"]))
    if state_dir:
        ResilienceHandler(state_dir).attach(trainer)
        trainer.run()
    else:
        with in_less_memory([trainer], "model"):
            trainer.run()
    return trainer, {"losses": losses, **network.state_dict()}


@pytest.mark.parametrize("samples", [1, 2])
@pytest.mark.parametrize(
    ("loss", "heads"),
    [
        (DiceCELoss(**ONE_HOT), 1),
        (DiceLoss(**ONE_HOT, reduction="sum"), 1),
        (DiceLoss(**ONE_HOT, reduction="none"), 1),
        (lambda output, label: (output - label).square().sum() / 100, 1),
        (DeepSupervisionLoss(DiceLoss(**ONE_HOT)), 2),
    ],
)
def test_uneven_parts_give_the_whole_batchs_weights_and_losses(use, loss, heads, samples):
    _, whole = train(Net(heads=heads), loss)
    use(samples=samples)
    _, split = train(network := Net(heads=heads), loss)
    torch.testing.assert_close(split, whole, rtol=1e-5, atol=1e-5)
    assert network.largest == samples and current.changes["split"] == SAME


def test_handlers_and_metrics_get_the_whole_batch(use, tmp_path):
    def run(name):
        metric = {"dice": MeanDice(output_transform=from_engine(["pred", "label"]))}
        discrete = AsDiscreted(["pred", "label"], argmax=[True, False], to_onehot=3)
        settings = {"key_train_metric": metric, "postprocessing": discrete}
        return train(Net(), DiceCELoss(**ONE_HOT), state_dir=tmp_path / name, **settings)[0].state

    whole = run("whole")
    use(samples=2)
    split = run("split")
    assert split.metrics == pytest.approx(whole.metrics)
    assert [int(each["pred"].meta["case"]) for each in split.output] == [5, 6, 7, 8]


def test_the_trainers_own_accumulation(use):
    if "accumulation_steps" not in SupervisedTrainer.__init__.__code__.co_varnames:
        pytest.skip("this MONAI has no accumulation_steps")
    _, whole = train(Net(), DiceCELoss(**ONE_HOT), accumulation_steps=2)
    use(samples=2)
    torch.testing.assert_close(train(Net(), DiceCELoss(**ONE_HOT), accumulation_steps=2)[1], whole)


def test_a_step_function_that_calls_the_stock_one_as_deepedit_does(use):
    use(samples=2)
    train(
        network := Net(), DiceCELoss(**ONE_HOT), iteration_update=lambda engine, batch: engine._iteration(engine, batch)
    )
    assert network.largest == 2


@pytest.mark.parametrize(
    ("norm", "loss", "reason"),
    [
        (nn.BatchNorm2d, DiceCELoss(**ONE_HOT), "BatchNorm"),
        (nn.Identity, DiceLoss(**ONE_HOT, batch=True), "the loss is over the whole batch"),
        (
            nn.Identity,
            lambda output, label: (output - label).square().mean().sqrt(),
            "the loss is over the whole batch",
        ),
    ],
)
def test_it_says_when_the_result_changes(use, caplog, norm, loss, reason):
    _, whole = train(Net(norm), loss)
    use(samples=2)
    _, split = train(Net(norm), loss)
    assert not torch.allclose(split["0.weight"], whole["0.weight"], atol=1e-5)
    assert caplog.text.count(f"This changes the result: {reason}") == 1
    assert split.get("1.num_batches_tracked", 10) == 10  # Trying the loss left the statistics alone.


@pytest.mark.parametrize("wrap", [AutoDDP, nn.parallel.DistributedDataParallel])
@ranks(2)
def test_all_ranks_take_rank_0s_split(rank, use, wrap):
    _, whole = train(wrap(Net()), DiceCELoss(**ONE_HOT), first=10 * rank)
    use(samples=None if rank else 2)
    _, split = train(wrap(network := Net()), DiceCELoss(**ONE_HOT), first=10 * rank)
    torch.testing.assert_close(split, whole)
    assert network.largest == 2


def test_another_models_remedies_are_not_taken(use):
    use(samples=2, model="another")
    train(network := Net(), DiceCELoss(**ONE_HOT))
    assert network.largest == 5
