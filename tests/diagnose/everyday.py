"""Everyday failures of MONAI trainings, each really caused. `python everyday.py` prints all their tracebacks."""

import gzip
import os
import resource
import traceback
from contextlib import contextmanager
from pathlib import Path

import nibabel
import numpy as np
import torch
from monai import transforms as T
from monai.bundle import ConfigParser
from monai.data import CacheDataset, DataLoader, Dataset, load_decathlon_datalist
from monai.engines import SupervisedTrainer
from monai.handlers import CheckpointLoader, StatsHandler
from monai.losses import DiceCELoss, DiceLoss
from monai.metrics import MeanIoU
from monai.networks.nets import UNETR, SegResNet, SwinUNETR, UNet
from monai.utils import optional_import

KEYS = ["image", "label"]


def image(name, size=(8, 8, 8), value=1):
    data = np.random.default_rng(0).integers(0, 2, size).astype("float32") * value
    nibabel.save(nibabel.Nifti1Image(data, np.eye(4)), name)
    return name


def case(name="case", size=(8, 8, 8), label_size=None, value=1):
    return {"image": image(f"{name}.nii.gz", size), "label": image(f"{name}_label.nii.gz", label_size or size, value)}


def written(name, content):
    Path(name).write_bytes(content)
    return name


def load(cases, *more, dataset=Dataset, **loader):
    pipeline = T.Compose([T.LoadImaged(KEYS), T.EnsureChannelFirstd(KEYS), *more])
    batches = iter(DataLoader(dataset(cases, pipeline), **loader))
    try:
        return list(batches)
    finally:
        if "num_workers" in loader:  # Left to the garbage collector, this takes 5 s.
            batches._shutdown_workers()


def load_file(name, **loader):
    return load([{**case(), "image": name}], **loader)


def cached(cases, pipeline):
    return CacheDataset(cases, pipeline, progress=False)


def cut_short():
    whole = gzip.decompress(Path(image("whole.nii.gz", (32, 32, 32))).read_bytes())
    return written("cut.nii.gz", gzip.compress(whole)[:2000])


def unet(classes=2, **more):
    return UNet(3, 1, classes, (2, 2, 2), (2, 2), **more)


def batch(channels=1, size=8, rows=1):
    return torch.zeros(rows, channels, size, size, size)


def train(*handlers, label=0):
    network, data = unet(), [{"image": batch(), "label": batch() + label}]
    optimizer, loss = torch.optim.SGD(network.parameters(), 0.1), DiceLoss(to_onehot_y=True)
    handlers = [StatsHandler(), *(make(network) for make in handlers)]
    SupervisedTrainer("cpu", 1, data, network, optimizer, loss, train_handlers=handlers).run()


def restore(saved, **options):
    torch.save(saved, "model.pt")
    unet().load_state_dict(torch.load("model.pt", **options))


def other_entry():
    torch.save({"net": unet().state_dict(), "epoch": 3}, "model.pt")
    train(lambda network: CheckpointLoader("model.pt", {"model": network}))


def half_a_checkpoint():
    torch.save(unet().state_dict(), "model.pt")
    torch.load(written("model.pt", Path("model.pt").read_bytes()[:3000]))


def only_numpy_reader(name):
    loader = T.LoadImage()
    loader.readers = [reader for reader in loader.readers if type(reader).__name__ == "NumpyReader"]
    T.Compose([loader])(name)


def parse(value, **others):
    ConfigParser({"part": value, **others}).get_parsed_content("part")


def imports(line):
    exec(line, {})


@contextmanager
def few_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 40, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def many_open_files():
    with few_descriptors():
        [open(__file__) for _ in range(10_000)]  # noqa: SIM115


CROP = T.RandCropByPosNegLabeld(KEYS, "label", (6, 6, 6), image_key="image")
FAULTS = {
    "missing file": lambda: load_file("liver 7.nii.gz"),
    "missing file in a loader's worker": lambda: load_file("gone.nii.gz", num_workers=1),
    "empty file": lambda: load_file(written("empty.nii.gz", b"")),
    "no image": lambda: load_file(written("page.nii.gz", b"<html>" * 99), dataset=cached),
    "cut file": lambda: load_file(cut_short()),
    "damaged array": lambda: load_file(written("array.npz", b"PK\x03\x04" * 9)),
    "too small": lambda: load([case(size=(8, 8, 3))], CROP, num_workers=1),
    "label in the loss": lambda: train(label=7),
    "label in cross entropy": lambda: DiceCELoss().ce(batch(2), batch() + 5),
    "label in a transform": lambda: load([case(value=4)], T.AsDiscreted("label", to_onehot=2)),
    "missing key": lambda: load([case()], T.ScaleIntensityd("img"), num_workers=1),
    "4D case": lambda: load([case()], T.EnsureChannelFirstd(KEYS, channel_dim="no_channel"), CROP),
    "no metadata": lambda: T.Compose([T.EnsureChannelFirstd("image")])({"image": torch.zeros(4, 4)}),
    "label of another size": lambda: load([case(label_size=(8, 8, 7))], CROP),
    "own function": lambda: load([case()], T.Lambdad("label", lambda label: label.nothing)),
    "collation": lambda: load([case("a"), case("b", (8, 8, 6))], batch_size=2),
    "collation in a loader's worker": lambda: load([case("a"), case("b", (8, 8, 6))], batch_size=2, num_workers=1),
    "strides": lambda: unet()(batch(size=10)),
    "strides in a sum": lambda: SegResNet(init_filters=8)(batch(size=12)),
    "strides of SwinUNETR": lambda: SwinUNETR(1, 2, feature_size=12)(batch(size=40)),
    "too deep": lambda: unet()(batch(size=4)),
    "against the label": lambda: DiceLoss()(batch(2), batch()),
    "one-hot label": lambda: DiceLoss(to_onehot_y=True)(batch(2), batch(2)),
    "metric": lambda: MeanIoU()(batch(2), batch(2, 6)),
    "channels": lambda: unet()(batch(4)),
    "2D batch": lambda: unet()(torch.zeros(1, 8, 8)),
    "BatchNorm": lambda: unet(norm="batch")(batch(size=4)),
    "other network": lambda: restore(SegResNet(init_filters=8).state_dict()),
    "other classes": lambda: restore(unet(5).state_dict()),
    "module prefix": lambda: restore(torch.nn.DataParallel(unet()).state_dict()),
    "wrapped network": lambda: torch.nn.DataParallel(unet()).load_state_dict(unet().state_dict()),
    "wrapping dictionary": lambda: restore({"epoch": 3, "state_dict": unet().state_dict()}),
    "other entry": other_entry,
    "weights_only": lambda: restore({"best": np.float64(0.9)}, weights_only=True),
    "half a checkpoint": half_a_checkpoint,
    "removed transform": lambda: imports("from monai.transforms import AddChanneld"),
    "removed attribute": lambda: T.AsChannelFirstd,
    "removed argument": lambda: UNETR(1, 2, 32, pos_embed="conv"),
    "removed img_size": lambda: SwinUNETR(img_size=64, in_channels=1, out_channels=2),
    "removed target": lambda: parse({"_target_": "AddChanneld", "keys": "image"}),
    "removed module": lambda: imports("import monai.engines.multi_gpu_supervised_trainer"),
    "meta_dict": lambda: load([case()])[0]["image_meta_dict"],
    "package": lambda: imports("import pyamg"),
    "optional package": lambda: optional_import("openslide")[0].OpenSlide,
    "own module": lambda: imports("import my_networks"),
    "reader": lambda: only_numpy_reader(image("spleen.nii.gz")),
    "target": lambda: parse({"_target_": "DiceCELos"}),
    "own target": lambda: parse({"_target_": "scripts.nets.Net"}),
    "argument": lambda: parse({"_target_": "DiceLoss", "softmx": True}),
    "missing argument": lambda: parse({"_target_": "Spacingd", "keys": "image"}),
    "reference": lambda: parse("$@netwrok", network=1),
    "expression": lambda: parse("$glob.glob('*')"),
    "data list": lambda: load_decathlon_datalist("Task09/dataset.json"),
    "descriptors": many_open_files,
    "own argument": lambda: batch(colour=1),
    "own index": lambda: batch()[0, 3],
    "own key in a bundle": lambda: parse("$@step()", step=lambda: {}["loss"]),
    "missing output folder": lambda: image("no_folder/prediction.nii.gz"),
}


def raised_by(name):
    try:
        FAULTS[name]()
    except Exception as error:
        return error
    raise AssertionError(f"'{name}' did not fail")


if __name__ == "__main__":
    for name in FAULTS:
        print(f"==== {name}", flush=True)
        print("".join(traceback.format_exception(raised_by(name))), end="", flush=True)
