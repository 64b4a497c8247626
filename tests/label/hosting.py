"""Real servers for the Label tests."""

import json
import os
import shutil
from pathlib import Path

import nibabel
import numpy as np
from PIL import Image

from monai_ddp_ext.demo.cases import cut_cases
from monai_ddp_ext.demo.history import read_runs, store_uri
from monai_ddp_ext.demo.server import Server
from monai_ddp_ext.label.scaffold import write_wrapper

WORKERS = {"ddp_ext.workers": "2", "ddp_ext.one.workers": "1", "ddp_ext.three.workers": "3"}
OBEYING_PERMISSIONS = ["setpriv", "--bounding-set=-dac_override"] if os.name == "posix" and os.geteuid() == 0 else []


class TinyServer(Server):
    """The tiny app behind the wrapper, with eight small blocks of real MRI."""

    def __init__(self, folder, conf=None, env=None):
        self.app = shutil.copytree(Path(__file__).with_name("tiny_app"), folder / "tiny app é")
        self.studies = folder / ("my études" if os.name == "posix" else "my studies")  # ITK for Windows needs ASCII.
        cut_cases(self.studies, count=8, block=(12, 16, 16))
        write_wrapper(folder / "wrapper")
        conf = {"ddp_ext.app": str(self.app), **WORKERS, **(conf or {})}
        super().__init__(folder / "wrapper", self.studies, conf, folder / "server.log", env)

    def folder(self, model, name="train_01"):
        return self.app / "model" / model / name

    def runs(self, model, name="train_01"):
        return read_runs(store_uri(self.folder(model, name)))

    def report(self, model, name="train_01"):
        return json.loads((self.folder(model, name) / "report.json").read_text())

    def plan_fault(self, kind, rank, phase, epoch):
        path = self.app / "model" / "faults" / f"rank{rank}_{phase}_{epoch}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(kind))
        return path

    def train_sync(self, model, **request):
        return self.call("POST", f"/train/{model}", params={"run_sync": "true"}, json=request)

    def trained(self, model, **request):
        reply = self.train_sync(model, **request)
        assert reply.ok, self.output()[-6000:]
        return reply.json()


def edit_volume(path, change):
    volume = nibabel.load(path)
    nibabel.save(nibabel.Nifti1Image(change(np.array(volume.dataobj)), volume.affine), path)


def swap_segments(path):
    """As a reader might who mixed up grey and white matter."""
    edit_volume(path, lambda label: ((3 - label) % 3).astype(np.uint8))


def write_frames(folder, size, box):
    """Three colour pictures in `studies`, and their masks in `labels`."""
    for name in ("studies", "labels"):
        (folder / name).mkdir()
    for number in range(3):
        mask = np.zeros((size, size), np.uint8)
        mask[box[0] + number : box[1], box[0] : box[1]] = 1
        colours = np.random.default_rng(number).integers(100, size=(size, size, 3)) + 150 * mask[..., None]
        Image.fromarray(colours.astype(np.uint8)).save(folder / "studies" / f"frame{number}.png")
        Image.fromarray(mask).save(folder / "labels" / f"frame{number}.png")
