"""The case at fault is named, and no other."""

import re

import monai.data as data
import pytest
import torch
from ignite.engine import Events
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import SmartCacheHandler, ValidationHandler
from monai.losses import DiceLoss
from monai.networks.nets import UNet
from monai.transforms import AsDiscreted, Compose, EnsureTyped, Lambdad, LoadImage, LoadImaged, RandCropByLabelClassesd
from torch import nn

from monai_ddp_ext.handlers import ResilienceHandler
from tests.data.studies import damage, examined, found, write_cases

pytestmark = pytest.mark.end_to_end

KEYS = ["image", "label"]
BAD = 5


@pytest.fixture
def cases(tmp_path):
    return write_cases(tmp_path)


def load(*more):
    return Compose([LoadImaged(KEYS, ensure_channel_first=True), *more])


def crop():
    return RandCropByLabelClassesd(KEYS, "label", 4, num_classes=3, num_samples=2)


def train(loader, folder, network=None, loss=None, handlers=(), scaler=None, **more):
    network = network or nn.Conv3d(1, 3, 1)
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    loss = loss or DiceLoss(to_onehot_y=True, softmax=True)
    handlers = [*handlers, ResilienceHandler(folder / "state")]
    trainer = SupervisedTrainer("cpu", 3, loader, network, optimizer, loss, train_handlers=handlers, **more)
    if scaler:
        trainer.amp = True
        trainer.add_event_handler(Events.STARTED, lambda: setattr(trainer, "scaler", scaler))
    trainer.run()


def loop(loader, network, loss):
    """As Auto3DSeg's templates do, with no metadata on the tensors."""
    for batch in loader:
        image, label = (batch[key].as_subclass(torch.Tensor) for key in KEYS)
        loss(network(image), label).backward()


def _smart_cache(cases, folder):
    dataset = data.SmartCacheDataset(cases, load(), 0.5, cache_num=4, shuffle=False, progress=False)
    train(data.DataLoader(dataset), folder, handlers=[SmartCacheHandler(dataset)])


def _arrays(cases, folder):
    image, label = ([case[key] for case in cases] for key in KEYS)
    one = LoadImage(ensure_channel_first=True, image_only=True)
    list(data.DataLoader(data.ArrayDataset(image, one, label, one), batch_size=2, num_workers=1))


def _in_parts(cases, folder):
    parts = torch.utils.data.ConcatDataset([data.Dataset(cases[:3], load()), data.Dataset(cases[3:], load())])
    list(data.DataLoader(torch.utils.data.Subset(parts, [7, 6, 5, 4]), batch_size=2, num_workers=1))


PLACES = {
    "main process": lambda cases, _: list(data.DataLoader(data.Dataset(cases, load()), batch_size=3)),
    "loader workers": lambda cases, _: list(
        data.DataLoader(data.Dataset(cases, load()), batch_size=3, shuffle=True, num_workers=2, persistent_workers=True)
    ),
    "cache": lambda cases, _: data.CacheDataset(cases, load(), num_workers=2, progress=False),
    "disk cache": lambda cases, folder: list(data.DataLoader(data.PersistentDataset(cases, load(), folder / "cache"))),
    "loader thread": lambda cases, _: list(data.ThreadDataLoader(data.Dataset(cases, load()), batch_size=2)),
    "thread and workers": lambda cases, _: list(data.ThreadDataLoader(data.Dataset(cases, load()), num_workers=1)),
    "replacement thread": _smart_cache,
    "separate lists": _arrays,
    "subset": _in_parts,
}


def _load_in(place, cases, folder):
    PLACES[place](cases, folder)


@pytest.mark.parametrize("place", PLACES)
def test_a_case_is_named_wherever_it_is_loaded(cases, tmp_path, place):
    damage(cases[BAD], "truncated")
    sent = examined(_load_in, place, cases, tmp_path)
    (case,) = found(sent)
    assert (case["cause"], case["file"]) == ("bad_case", cases[BAD]["image"])
    assert re.match(r"LoadImaged? cannot read the file \(it is cut short\)", case["reason"])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_stock_names_no_file_and_its_loader_thread_drops_the_rest_of_the_epoch(cases):
    damage(cases[BAD], "truncated")
    with pytest.raises(RuntimeError) as failure:
        data.CacheDataset(cases, load(), progress=False)
    assert "image_5" not in f"{failure.value} {failure.value.__cause__}"
    assert len(list(data.ThreadDataLoader(data.Dataset(cases, load())))) == BAD


def _loader(cases, *transforms, **more):
    return data.DataLoader(data.Dataset(cases, load(*transforms)), **more)


def _strided():
    return UNet(3, 1, 3, (2, 2), (2,))


def _validate(cases, folder):
    network = nn.Conv3d(1, 3, 1)
    discrete = AsDiscreted(["pred", "label"], argmax=[True, False], to_onehot=3)
    evaluator = SupervisedEvaluator("cpu", _loader(cases[4:], batch_size=2), network, postprocessing=discrete)
    train(_loader(cases[:4]), folder, network, handlers=[ValidationHandler(1, evaluator)])


class LogOfVolume(nn.Module):
    def forward(self, prediction, label):
        return (prediction.mean((1, 2, 3, 4)) * label.sum((1, 2, 3, 4)).log()).mean()


def _cross_entropy(prediction, label):
    return nn.CrossEntropyLoss()(prediction, label[:, 0].long())


def _late_assertion(cases, _):
    """As on CUDA, where the error comes from whichever call is next."""
    network, loader = nn.Conv3d(1, 3, 1), _loader(cases)
    for number, batch in enumerate(loader):
        if number == BAD + 1:
            raise RuntimeError("CUDA error: device-side assert triggered")
        outputs = network(batch["image"])  # noqa: F841


NO_META = EnsureTyped(KEYS, track_meta=False)
CLASSES = "label value 7, but the network has 3 classes"
# What is wrong, the training, and the cause, the file and the words to expect.
FAULTS = {
    "missing": ("missing label", lambda c, f: train(_loader(c), f), "bad_case", "label", "the file is missing"),
    "too small": (
        "thin",
        lambda c, f: train(_loader(c, crop(), num_workers=1), f),
        *("bad_case", "image", "too small for RandCropByLabelClassesd (image 1x8x8x3 and label 1x8x8x3)"),
    ),
    "transform": (
        "short label",
        lambda c, f: train(_loader(c, Lambdad("label", lambda label: label.reshape(1, 8, 8, 8))), f),
        *("transform_failed", "label", "Lambdad fails on its label (image 1x8x8x8 and label 1x8x8x6)"),
    ),
    "collation": (
        "odd",
        lambda c, f: train(_loader(c, batch_size=2, num_workers=1), f),
        *("shape_mismatch", "image", "image 1x8x8x7 and label 1x8x8x7, but the other cases have image 1x8x8x8"),
    ),
    "channels": ("three channels", lambda c, f: train(_loader(c), f), "shape_mismatch", "image", "Conv3d fails on it"),
    "strides": (
        "odd",
        lambda c, f: train(data.ThreadDataLoader(data.Dataset(c, load(NO_META))), f, _strided()),
        *("shape_mismatch", "image", "1x8x8x7"),
    ),
    "loss": ("short label", lambda c, f: train(_loader(c), f), "shape_mismatch", "image", "DiceLoss fails on it"),
    "label": (
        "label 7",
        lambda c, f: train(_loader(c, NO_META, batch_size=3), f),
        "label_out_of_range",
        "label",
        CLASSES,
    ),
    "label in a loop": (
        "label 7",
        lambda c, f: loop(_loader(c, batch_size=4, shuffle=True, num_workers=2), nn.Conv3d(1, 3, 1), _cross_entropy),
        *("label_out_of_range", "label", CLASSES),
    ),
    "label in a transform": (
        "label 7",
        lambda c, f: train(_loader(c, AsDiscreted("label", to_onehot=3)), f, loss=DiceLoss(softmax=True)),
        *("label_out_of_range", "label", "label value 7, but AsDiscreted expects 3 classes"),
    ),
    "label in validation": ("label 7", _validate, "label_out_of_range", "label", CLASSES),
    "label on a GPU": ("label 7", _late_assertion, "label_out_of_range", "label", CLASSES),
    "nan": ("nan", lambda c, f: train(_loader(c, batch_size=3), f), "non_finite_loss", "image", "image holds NaN"),
    "nan from the loss": (
        "empty label",
        lambda c, f: train(_loader(c, batch_size=2), f, loss=LogOfVolume()),
        *("non_finite_loss", "label", "LogOfVolume is not finite for its label"),
    ),
}


def _train_with(fault, cases, folder):
    FAULTS[fault][1](cases, folder)


@pytest.mark.parametrize("fault", FAULTS)
def test_what_is_wrong_is_said_in_the_users_terms(cases, tmp_path, fault):
    kind, _, cause, key, words = FAULTS[fault]
    damage(cases[BAD], kind)
    sent = examined(_train_with, fault, cases, tmp_path)
    assert [(case["cause"], case["file"]) for case in found(sent)] == [(cause, cases[BAD][key])], sent
    assert words in found(sent)[0]["reason"]


class Failing(nn.Conv3d):
    def __init__(self, error, calls):
        super().__init__(1, 3, 1)
        self.error, self.calls, self.count = error, calls, 0

    def forward(self, image):
        self.count += 1
        if self.count in self.calls:
            raise self.error
        return super().forward(image)


def _fail_at(cases, folder, error, calls):
    train(_loader(cases), folder, Failing(error, calls))


@pytest.mark.parametrize(
    ("error", "calls", "step"),
    [
        (ValueError("once"), [3], 2),
        (NameError("a typo"), range(1, 99), 0),
        (RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB"), range(3, 99), 2),
    ],
)
def test_an_error_that_is_not_the_cases_fault_blames_none(cases, tmp_path, error, calls, step):
    sent = examined(_fail_at, cases, tmp_path, error, calls)
    assert (found(sent), found(sent, "working_on")) == ([], [f"It was working on {cases[step]['image']}."])


def _fail_in_a_handler(cases, _):
    for batch in _loader(cases):
        raise ValueError(f"the shape of the world is not {batch['image'].shape}")


def test_an_error_outside_the_computation_names_no_file(cases, tmp_path):
    assert [list(notice) for notice in examined(_fail_in_a_handler, cases, tmp_path)] == [["raised"]]


def _wrong_channels(cases, folder):
    train(_loader(cases), folder, nn.Conv3d(4, 3, 1))


def test_a_broken_pipeline_shows_in_the_next_cases(cases, tmp_path):
    assert [case["cause"] for case in found(examined(_wrong_channels, cases, tmp_path))] == ["shape_mismatch"] * 3


def _remove_nan(cases, folder):
    train(_loader(cases, Lambdad("image", torch.nan_to_num)), folder)


def _with_scaler(cases, folder):
    train(_loader(cases), folder, scaler=torch.amp.GradScaler("cpu"))


def test_nan_that_does_no_harm_stops_nothing(cases, tmp_path):
    damage(cases[BAD], "nan")
    assert not found(examined(_remove_nan, cases, tmp_path), "raised")
    sent = examined(_with_scaler, cases, tmp_path)
    assert not found(sent, "raised")
    assert sum("image_5" in warning and "loss is not finite" in warning for warning in found(sent, "warning")) == 1
