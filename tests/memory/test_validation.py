"""Fewer windows, and the CPU. `test_gpu.py` shows that they need less of a device's memory."""

from contextlib import nullcontext

import pytest
import torch
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator
from monai.engines.workflow import Workflow
from monai.handlers import MeanDice, from_engine
from monai.inferers import SliceInferer, SlidingWindowInferer, SlidingWindowInfererAdapt
from monai.transforms import AsDiscreted, Compose, EnsureTyped, Lambdad, ToDeviced
from torch import nn

from monai_ddp_ext.memory.worker.validation import smaller_validations

pytestmark = pytest.mark.end_to_end


def validate(inferer, moves=(), mode="eval", within=nullcontext):
    torch.manual_seed(0)
    kind = (nn.Conv2d, nn.BatchNorm2d) if isinstance(inferer, SliceInferer) else (nn.Conv3d, nn.BatchNorm3d)
    network, windows = nn.Sequential(kind[0](1, 3, 3, padding=1), kind[1](3)), []
    network.register_forward_pre_hook(lambda _, inputs: windows.append(len(inputs[0])))
    cases = [{"image": torch.randn(1, 8, 8, 8), "label": torch.randint(3, (1, 8, 8, 8))} for _ in range(2)]
    evaluator = SupervisedEvaluator(
        "cpu",
        DataLoader(Dataset(cases)),
        network,
        inferer=inferer,
        postprocessing=Compose([*moves, AsDiscreted(["pred", "label"], argmax=[True, False], to_onehot=3)]),
        key_val_metric={"dice": MeanDice(output_transform=from_engine(["pred", "label"]))},
        mode=mode,
    )
    run = evaluator.run  # as a handler that wraps it holds it
    with within():
        run()
    return evaluator.state.metrics["dice"], max(windows)


@pytest.mark.parametrize(
    "inferer",
    [
        SlidingWindowInferer(4, 4, mode="gaussian"),
        SlidingWindowInfererAdapt(4, 4),
        SliceInferer(roi_size=(4, 4), sw_batch_size=4),
    ],
)
def test_the_scores_stay_the_same(use, inferer):
    (dice, windows), stock = validate(inferer), Workflow.run
    use(windows=1, validate_on_cpu=True)
    # Each would fail here, or lose the values, if it left the CPU.
    moves = [EnsureTyped("pred", device="meta"), ToDeviced("label", "cuda:7"), Lambdad("pred", lambda x: x.cuda())]
    assert (windows, validate(inferer, moves, within=smaller_validations)) == (4, (dice, 1))
    assert (inferer.sw_batch_size, inferer.device, Workflow.run) == (4, None, stock)


def test_windows_that_share_batch_statistics_stay_together(use):
    before = validate(SlidingWindowInferer(4, 4), mode="train")
    use(windows=1)
    assert validate(SlidingWindowInferer(4, 4), mode="train", within=smaller_validations) == before
