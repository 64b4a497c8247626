"""What `Resumable` refuses, and the parts of saving within an epoch."""

import threading

import pytest
import torch
from monai.data import DataLoader, Dataset, ZipDataset
from monai.transforms import RandSpatialCrop
from torch import nn

from monai_ddp_ext import Resumable
from monai_ddp_ext.checkpoint.background import BackgroundWriter, host_copy, seconds_between
from monai_ddp_ext.errors import UsageError

pytestmark = pytest.mark.end_to_end


def train(folder, cases=range(4), epochs=3, until=None, network=None):
    training, done = Resumable(folder, network=network or nn.Linear(1, 1)), []
    for epoch in training.epochs(epochs):
        if epoch == until:
            break
        done += [(epoch, *batch.tolist()) for batch in training.batches(DataLoader(Dataset(list(cases))))]
    return done


def test_an_unfinished_loop_is_continued_and_a_finished_one_starts_anew(tmp_path):
    assert train(tmp_path, until=2)[-1] == (1, 3)
    assert train(tmp_path)[0] == (2, 0)
    assert train(tmp_path)[0] == (0, 0)


def test_another_training_is_never_continued(tmp_path, caplog):
    train(tmp_path, until=2)
    with pytest.raises(UsageError, match=r"is not this one: its cases changed.*move its folder"):
        train(tmp_path, cases=range(1, 5))
    assert train(tmp_path, epochs=4)[0] == (0, 0) and "its number of epochs changed" in caplog.text


def test_wrong_use_is_refused(tmp_path):
    with pytest.raises(UsageError, match="best is a float"):
        Resumable(tmp_path, network=nn.Linear(1, 1), best=0.5)
    with pytest.raises(UsageError, match="no network"):
        Resumable(tmp_path, scores={})
    with pytest.raises(UsageError, match="once in each turn"):
        Resumable(tmp_path, network=nn.Linear(1, 1)).batches([])


def test_nan_is_never_saved(tmp_path):
    network = nn.Linear(1, 1)
    training = Resumable(tmp_path, network=network)
    with pytest.raises(FloatingPointError, match="in epoch 1"):
        for _ in training.epochs(2):
            for _ in training.batches([1, 2, 3]):
                network.weight.data.fill_(float("nan"))
    assert [path.name for path in (tmp_path / "resume").glob("*.pt")] == ["epoch_000000.pt"]


def test_an_image_and_its_label_in_two_datasets_get_the_same_crops(tmp_path):
    volumes = [torch.arange(50.0)[None]] * 8
    loader = DataLoader(ZipDataset([Dataset(volumes, RandSpatialCrop([4], random_size=False)) for _ in range(2)]))
    training = Resumable(tmp_path, network=nn.Linear(1, 1))
    crops = [
        [each.flatten().tolist() for each in pair] for _ in training.epochs(2) for pair in training.batches(loader)
    ]
    assert all(image == label for image, label in crops) and len({image[0] for image, _ in crops}) > 8


@pytest.mark.parametrize("cost", [0, 0.01, 0.5, 2, 2.9, 10])
def test_auto_costs_at_most_a_hundredth_and_if_it_can_loses_at_most_5_minutes(cost):
    seconds = seconds_between(cost)
    assert cost <= seconds / 100 and seconds <= max(300, 100 * cost)


def test_a_background_write_has_its_own_copy_and_passes_on_its_error():
    state, may_go_on, written = nn.Linear(1, 1).state_dict(), threading.Event(), []
    copy, writer, before = host_copy({"network": state}), BackgroundWriter(), state["bias"].item()
    writer.start(lambda: may_go_on.wait() and written.append(copy["network"]["bias"].item()))
    state["bias"] += 1
    may_go_on.set()
    writer.start(lambda: open("/dev/full", "wb", buffering=0).write(b"x"))  # noqa: SIM115
    with pytest.raises(OSError, match="No space"):
        writer.wait()
    assert written == [before]
