"""The cases and the network that every integration trains, and the faults that strike in a worker.

The files in `tests/released/` are of this training too, so a change of its cases or settings fails the tests there.
"""

import os
import signal
import sys
import zlib
from contextlib import suppress
from pathlib import Path

import nibabel
import numpy as np
import psutil
import torch
from ignite.engine import Events

from tests.waiting import wait_until

EPOCHS = 4
CASES = [f"case_{number}.nii.gz" for number in range(5)]
VALIDATED = 1  # how many of them
EDGE = 4

# From a driver to its workers. In a config or a request, they would make each job a different training.
FAULT = "MATRIX_FAULT"  # "kind:epoch"; it strikes in the first attempt only
STEP_FAULT = "MATRIX_STEP_FAULT"  # "SIGNAL:step", or "none:0". With it, the network has dropout.
JOB = "MATRIX_JOB"  # a folder for what the workers and the test tell each other


def write_cases(folder):
    """In MONAI Label's layout."""
    (folder / "labels" / "final").mkdir(parents=True)
    for number, name in enumerate(CASES):
        image = (np.arange(EDGE**3).reshape([EDGE] * 3) * (7 + 2 * number) % 30 / 10).astype(np.float32)
        nibabel.save(nibabel.Nifti1Image(image, np.eye(4)), folder / name)
        nibabel.save(nibabel.Nifti1Image(image.astype(np.uint8), np.eye(4)), folder / "labels" / "final" / name)


def edit_label(folder):
    """One voxel, of a case that every integration trains on."""
    path = folder / "labels" / "final" / CASES[2]
    label = np.array(nibabel.load(path).dataobj)
    label[1, 1, 1] = (label[1, 1, 1] + 1) % 3
    nibabel.save(nibabel.Nifti1Image(label, np.eye(4)), path)


class Net(torch.nn.Sequential):
    def __init__(self):
        if _is_due("exit", epoch=0):
            sys.exit(0)
        if STEP_FAULT in os.environ:  # so that two trainings can be compared
            torch.manual_seed(0)
        super().__init__(torch.nn.Conv3d(1, 2, 1), torch.nn.BatchNorm3d(2), torch.nn.Conv3d(2, 3, 1))

    def forward(self, image):
        return super().forward(torch.nn.functional.dropout(image, 0.2, self.training and STEP_FAULT in os.environ))


class Watcher:
    """The handler that records epochs and strikes, where there is a trainer."""

    def attach(self, trainer):
        trainer.add_event_handler(Events.EPOCH_STARTED, self.started)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self.stepped)

    def started(self, trainer):
        _record(trainer.state.epoch, trainer.network)

    def stepped(self, trainer):
        on_step(trainer.state.iteration, trainer.network)
        if (trainer.state.iteration - 1) % trainer.state.epoch_length == 0:
            _strike(trainer.state.epoch, trainer.network, stop=trainer.terminate)


class WatchingNet(Net):
    """Does the same in a loop without a trainer. `done` is the number of epochs that the loop skips."""

    def __init__(self, done):
        super().__init__()
        self.epoch = done

    def train(self, mode=True):
        if mode:
            self.epoch += 1
            _record(self.epoch, self)
            _strike(self.epoch, self, stop=_signal_the_supervisor)
        return super().train(mode)


def _record(epoch, network):
    print(f"routine of rank {os.environ['RANK']}\nWARNING of rank {os.environ['RANK']}")
    if os.environ["RANK"] == "0":
        with Path(os.environ[JOB], "epochs").open("a") as epochs:
            print(epoch, _checksum(network), file=epochs)


def on_step(step, network):
    """Record the step with its weights, and signal the whole job if that is due."""
    if STEP_FAULT not in os.environ or os.environ["RANK"] != "0":
        return
    with Path(os.environ[JOB], "steps").open("a") as steps:
        print(step, _checksum(network), file=steps)
    name, due = os.environ[STEP_FAULT].split(":")
    if step == int(due):
        job = psutil.Process(int(Path(os.environ[JOB], "pid").read_text()))
        others = [each for each in (job, *job.children(recursive=True)) if each.pid != os.getpid()]
        for process in (*others, psutil.Process()):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(getattr(signal, name))


def _checksum(network):
    return zlib.crc32(b"".join(each.cpu().numpy().tobytes() for each in network.state_dict().values()))


def _is_due(kind, epoch):
    return os.environ.get(FAULT) == f"{kind}:{epoch}" and os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0"


def _strike(epoch, network, stop):
    if _is_due("nan", epoch):
        # The loss stays finite, since training does not use the running statistics.
        next(each for name, each in network.named_buffers() if name.endswith("running_mean")).fill_(float("nan"))
    if int(os.environ["RANK"]) != int(os.environ["WORLD_SIZE"]) - 1:
        return
    if _is_due("stop", epoch):
        Path(os.environ[JOB], "weights_at_stop").write_text(str(_checksum(network)))
        stop()
    if _is_due("raise", epoch):
        raise ValueError("the scanner is on fire")
    if _is_due("wait_and_die", epoch):
        Path(os.environ[JOB], "waiting").touch()
        wait_until(Path(os.environ[JOB], "go_on").exists, seconds=400)
        os.kill(os.getpid(), signal.SIGKILL)


def _signal_the_supervisor():
    os.kill(int(Path(os.environ[JOB], "pid").read_text()), signal.SIGTERM)
    signal.pause()  # until the supervisor passes it on
