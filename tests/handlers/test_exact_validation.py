import pytest
import torch
from ignite.metrics import Accuracy, Precision
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator
from monai.handlers import ROCAUC, ConfusionMatrix, MeanDice, from_engine
from monai.transforms import AsDiscreted
from torch.nn.parallel import DistributedDataParallel

from monai_ddp_ext import AutoDDP, collectives
from monai_ddp_ext.handlers.exact_validation import ExactValidation
from tests.handlers.ranks import on_ranks

pytestmark = pytest.mark.end_to_end

COUNTS = (1, 3, 5)


def validate(count, wrap=AutoDDP, ours=True):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 1), torch.nn.BatchNorm2d(2))
    cases = [{"image": torch.randn(1, 6, 6), "label": torch.randint(2, (1, 6, 6))} for _ in range(count)]
    wrapped = wrap(network) if collectives.size() > 1 else network
    network[1].running_mean[0] += collectives.rank()  # As after a step: each rank has seen its own batch.
    pair = from_engine(["pred", "label"])

    def classes(output):
        return torch.stack(pair(output)[0]), torch.stack(pair(output)[1]).argmax(1)

    def voxels(output):
        return tuple(torch.stack(part)[:, 1].flatten() for part in pair(output))

    evaluator = SupervisedEvaluator(
        "cpu",
        DataLoader(Dataset(cases[collectives.rank() :: collectives.size()])),
        wrapped,
        postprocessing=AsDiscreted(("pred", "label"), argmax=(True, False), to_onehot=2),
        key_val_metric={"dice": MeanDice(output_transform=pair, include_background=False)},
        additional_metrics={
            "f1": ConfusionMatrix(metric_name="f1 score", output_transform=pair),
            "auc": ROCAUC(output_transform=voxels),
            "accuracy": Accuracy(classes),
            "precision": Precision(classes, average=True),
        },
    )
    if ours and collectives.size() > 1:
        ExactValidation().attach(evaluator)
    for epoch in (1, 2):
        evaluator.run(epoch)
    return {name: float(value) for name, value in evaluator.state.metrics.items()}


@pytest.mark.parametrize("wrap", [AutoDDP, DistributedDataParallel])
@pytest.mark.parametrize("workers", [2, 3])
def test_metrics_do_not_depend_on_the_worker_count(workers, wrap):
    expected = [pytest.approx(validate(count), abs=1e-6) for count in COUNTS]
    assert on_ranks(workers, lambda: [validate(count, wrap) for count in COUNTS]) == [expected] * workers


def test_stock_fails_when_a_worker_has_no_case():
    with_case, _ = on_ranks(2, validate, 1, DistributedDataParallel, False)
    assert isinstance(with_case, RuntimeError)
