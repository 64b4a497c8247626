"""A different training is never continued, and the same one always is."""

import gzip
import inspect
import shutil
from functools import partial

import pytest
import torch
from monai import transforms
from monai.data import Dataset
from monai.losses import DiceCELoss
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import ConcatDataset, Subset, SubsetRandomSampler, TensorDataset

from monai_ddp_ext.data import checksums
from monai_ddp_ext.data.cases import as_case, contents
from monai_ddp_ext.training.cases import case_facts
from monai_ddp_ext.training.fingerprint import changes
from monai_ddp_ext.training.settings import settings_of
from tests.training.toy import build, crash, first_epoch, load, numbered

pytestmark = pytest.mark.end_to_end


def a_folder_each(numbers):
    return Dataset(
        [{"image": f"/kits/case_{n}/image.nii.gz", "label": f"/kits/case_{n}/mask.nii.gz"} for n in numbers], load
    )


def modalities(numbers):
    return Dataset([{"image": [f"/d/{n}_t1.nii", f"/d/{n}_t2.nii"], "label": n % 2} for n in numbers], load)


def transformed(*steps):
    return Dataset(numbered(range(8)).data, transforms.Compose(steps))


def sgd(**settings):
    return lambda network: SGD(network.parameters(), 0.01, 0.9, **settings)


def decaying(rate):
    return lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda epoch: rate**epoch)


def with_dropout(p):
    return lambda: nn.Sequential(nn.Linear(2, 2), nn.Dropout(p))


def weighted(weight):
    return nn.BCEWithLogitsLoss(pos_weight=torch.full((2,), weight))


SIXTEEN = numbered(range(16))
# The argument, its two values, and what the log says of the change.
CHANGES = {
    "other patients": ("data", lambda n: a_folder_each(range(8 * n, 8 * n + 8)), "cases changed (list of training"),
    "lists of files": ("data", lambda n: modalities(range(8 * n, 8 * n + 8)), "cases changed (list of training"),
    "more cases": ("data", lambda n: numbered(range(8 + 4 * n)), "number of training cases from 8 to 12"),
    "a Subset": ("data", lambda n: Subset(SIXTEEN, range(8 * n, 8 * n + 8)), "cases changed"),
    "a ConcatDataset": ("data", lambda n: ConcatDataset([numbered([n]), numbered([5])]), "cases changed"),
    "a transform's argument": (
        "data",
        lambda n: transformed(transforms.RandGaussianNoised("image", std=0.1 + n)),
        "std from 0.1 to 1.1",
    ),
    "one more transform": (
        "data",
        lambda n: transformed(*[transforms.ShiftIntensityd("image", 1)] * (1 + n)),
        "transforms changed",
    ),
    "nesterov": ("optimizer", lambda n: sgd(nesterov=bool(n)), "optimizer.nesterov from False to True"),
    "gamma": ("scheduler", lambda n: partial(lr_scheduler.StepLR, step_size=1, gamma=0.5 + n), "gamma from 0.5 to 1.5"),
    "step size": ("scheduler", lambda n: partial(lr_scheduler.StepLR, step_size=1 + n), "from 1 to 2"),
    "a lambda": ("scheduler", lambda n: decaying(0.5 + n), "rate from 0.5 to 1.5"),
    "a loss weight": ("loss", lambda n: weighted(1.0 + 49 * n), "pos_weight from [1.0, 1.0] to [50.0, 50.0]"),
    "another loss": ("loss", lambda n: [nn.MSELoss, nn.L1Loss][n](), "from MSELoss to L1Loss"),
    "dropout": ("network", lambda n: with_dropout(0.25 * (1 + n)), "dropout of network from [0.25] to [0.5]"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_starts_anew_and_is_named_and_no_change_resumes(tmp_path, caplog, change):
    argument, value, said = CHANGES[change]
    crash(build(tmp_path, **{argument: value(0)}))
    same = build(tmp_path, **{argument: value(0)})
    crash(same, 5)
    assert same.epochs_run == [4, 5] and "Starting anew" not in caplog.text
    assert first_epoch(build(tmp_path, **{argument: value(1)})) == 1
    assert said in caplog.text
    assert (tmp_path / "resume.previous" / "epoch_000004.pt").exists()


def test_another_fold_through_a_sampler_starts_anew(tmp_path):
    crash(build(tmp_path, SIXTEEN, sampler=SubsetRandomSampler(range(8))))
    assert first_epoch(build(tmp_path, SIXTEEN, sampler=SubsetRandomSampler(range(8, 16)))) == 1


def on_disk(folder):
    files = sorted((folder / "images").iterdir())
    return Dataset([{"image": str(file), "label": folder / "labels" / file.name} for file in files], load)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
@pytest.mark.parametrize("edited", [False, True])
def test_moving_the_data_and_the_work_folder_is_no_change_and_an_edited_label_is(tmp_path, caplog, suffix, edited):
    pack = gzip.compress if suffix.endswith("gz") else bytes
    for kind in ("images", "labels"):
        (tmp_path / "old" / kind).mkdir(parents=True)
        for number in range(4):
            (tmp_path / "old" / kind / f"{number}{suffix}").write_bytes(pack(bytes([number]) * 300_000))
    crash(build(tmp_path / "old" / "run", on_disk(tmp_path / "old")))
    moved = shutil.copytree(tmp_path / "old", tmp_path / "new place", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "old")
    if edited:
        (moved / "labels" / f"2{suffix}").write_bytes(pack(bytes([2]) * 150_000 + b"x" + bytes([2]) * 149_999))
    assert first_epoch(build(moved / "run", on_disk(moved))) == (1 if edited else 4)
    assert ("its cases changed (label files of training cases)" in caplog.text) is edited


def test_what_cannot_be_compared_is_no_change():
    class Opaque:
        def __init__(self):
            self.token = object()

    def fingerprint(**more):
        dataset = TensorDataset(torch.ones(3, dtype=torch.bfloat16))
        return {"settings": settings_of({"thing": Opaque()}) | more, "cases": case_facts(contents(dataset), "cases")}

    assert changes(fingerprint(), fingerprint(new="1") | {"another topic": {"name": "1"}}) == []


def test_paths_in_settings_count_by_their_files_names():
    def facts(folder, file="list.json"):
        config = {"data_dir": folder, "list": f"{folder}/{file}", "cases": f"$load('{folder}/{file}', fold=1)"}
        return {"config": settings_of(config)}

    assert changes(facts("/data/a"), facts("/scratch/my data")) == changes(facts("/data/a"), facts(r"D:\data")) == []
    assert "list from list.json to other.json" in changes(facts("/data/a"), facts("/data/a", "other.json"))[0]


def test_monais_losses_count_by_their_weights():
    before, now = ({"loss": settings_of(DiceCELoss(lambda_dice=each))} for each in (1.0, 0.5))
    assert changes(before, now) == ["its loss changed (lambda_dice from 1.0 to 0.5)"]


def test_what_a_random_transform_has_drawn_is_no_setting():
    """A script may look at a batch before it trains, and does not always seed first."""
    size = (4, 4, 4)
    given = {"keys": "image", "prob": 1.0, "label_key": "label", "roi_size": size, "spatial_size": size, "holes": 1}
    given |= {"num_samples": 2, "roi_scale": 0.5, "factors": 0.3, "offsets": 0.3, "w_key": "label", "num_classes": 2}
    given |= {"sigma_range": (1, 2), "magnitude_range": (1, 2), "rotate_range": 1.0, "range_x": 1.0, "patch_size": size}
    tried, volatile = 0, {}
    for name in dir(transforms):
        if name.startswith("Rand") and name.endswith("d") and inspect.isclass(kind := getattr(transforms, name)):
            try:
                transform = kind(**{key: given[key] for key in inspect.signature(kind).parameters.keys() & given})
                before = {name: settings_of(transform)}
                transform({"image": torch.rand(1, 8, 8, 8), "label": (torch.rand(1, 8, 8, 8) > 0.5).float()})
            except Exception:  # It needs other arguments or another library.
                continue
            tried += 1
            volatile |= dict.fromkeys(changes(before, {name: settings_of(transform)}))
    assert tried > 25 and list(volatile) == []


def test_small_files_are_read_whole_and_large_ones_within_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "BYTES_READ", 2**20)
    label, image, series = tmp_path / "label.nii", tmp_path / "image.nii", tmp_path / "series"
    series.mkdir()

    def facts(at_label=0, at_image=0, slices=1):
        label.write_bytes(bytes(100_000) + bytes([at_label]) + bytes(100_000))
        image.write_bytes(bytes(100_000) + bytes([at_image]) + bytes(2**23))
        (series / f"{slices}.dcm").touch()
        return {"cases": case_facts([as_case({"label": label, "image": image, "series": series})], "cases")}

    before = facts()
    assert changes(before, facts(at_label=1)) == ["its cases changed (label files of cases)"]
    assert changes(before, facts(at_image=1)) == []
    assert changes(before, facts(slices=2)) == ["its cases changed (series files of cases)"]
