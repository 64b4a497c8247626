"""The batch scripts of docs/slurm.md on a real SLURM. Its shortest time limit is a minute."""

import json
import re
from pathlib import Path

import pytest

from tests.bundle.tissue import copy_bundle
from tests.slurm.cluster import obstacle, started
from tests.waiting import wait_until

pytestmark = pytest.mark.extended

ONE_NODE, SEVERAL = re.findall(r"```bash\n(.*?)```", (Path(__file__).parents[2] / "docs/slurm.md").read_text(), re.S)
both_examples = pytest.mark.parametrize("batch", [ONE_NODE, SEVERAL], ids=["one", "several"])
STEPS = 400
# An unseeded split, and steps that are slow until the job has been requeued or `hurry` exists.
TRAIN = f"""
import os, random, time
import torch
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedTrainer

def loss(output, label):
    if os.environ["RANK"] == "0":
        with open("steps", "a") as file:
            file.write(".")
    time.sleep(0 if "SLURM_RESTART_COUNT" in os.environ or os.path.exists("hurry") else 1)
    return (output - label).square().mean()

torch.distributed.init_process_group("gloo")
cases = [dict(image=torch.ones(1) * random.random(), label=torch.ones(1)) for _ in range({STEPS})]
network = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
SupervisedTrainer("cpu", 1, DataLoader(Dataset(cases)), network, torch.optim.Adam(network.parameters()), loss).run()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if reason := obstacle():
        pytest.skip(reason)
    with started(tmp_path_factory.mktemp("slurm")) as running:
        yield running


class Submitted:
    def __init__(self, cluster, folder, batch, *flags, script=TRAIN):
        self.cluster, self.folder = cluster, folder
        batch = re.sub(r"#SBATCH --gpus.*\n", "", batch).replace("--nproc-per-node gpu", "--nproc-per-node 1")
        (folder / "job.sh").write_text(batch)
        (folder / "train.py").write_text(script)
        self.id = cluster("sbatch", "--parsable", "--output=log", *flags, "job.sh", cwd=folder)

    def read(self, name):
        return (self.folder / name).read_text() if (self.folder / name).exists() else ""

    def await_step(self):
        wait_until(lambda: self.read("steps") or self.has_ended())

    def has_ended(self):
        return not self.cluster("squeue", "-h", "-j", self.id)

    def ended(self):
        """Its state, how often it was requeued, and its log."""
        wait_until(self.has_ended, 400)
        print(log := self.read("log"))
        return self.cluster.field(self.id, "JobState"), int(self.cluster.field(self.id, "Restarts")), log


@both_examples
def test_the_example_stops_before_the_limit_and_goes_on(cluster, tmp_path, batch):
    job = Submitted(cluster, tmp_path, batch, "--time=1")
    state, restarts, log = job.ended()
    assert (state, restarts, len(job.read("steps"))) == ("COMPLETED", 1, STEPS)
    assert "left before its time limit. It is saved after step" in log and log.count("is requeued") == 1
    assert json.loads(job.read("runs/spleen/report.json"))["status"] == "finished"


@both_examples
def test_scancel_saves_and_is_final(cluster, tmp_path, batch):
    job = Submitted(cluster, tmp_path, batch)
    job.await_step()
    cluster("scancel", job.id)
    state, restarts, log = job.ended()
    assert (state, restarts) == ("CANCELLED", 0) and "It is saved after step" in log and "is not requeued" in log


def test_a_limit_that_was_shortened_still_saves_and_requeues(cluster, tmp_path):
    job = Submitted(cluster, tmp_path, ONE_NODE)
    job.await_step()
    cluster("scontrol", "update", f"JobId={job.id}", "TimeLimit=1")
    assert job.ended()[:2] == ("COMPLETED", 1) and len(job.read("steps")) == STEPS


def test_a_limit_that_was_extended_stops_nothing(cluster, tmp_path):
    job = Submitted(cluster, tmp_path, ONE_NODE, "--time=1")
    job.await_step()
    cluster("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    wait_until(lambda: cluster.field(job.id, "RunTime") > "00:01:00" or job.has_ended())
    (tmp_path / "hurry").touch()
    assert job.ended()[:2] == ("COMPLETED", 0)


def test_a_script_that_saves_nothing_gets_all_its_time_and_no_more(cluster, tmp_path):
    job = Submitted(cluster, tmp_path, ONE_NODE, "--time=1", script="import time; time.sleep(600)")
    state, restarts, log = job.ended()
    assert (state, restarts) == ("TIMEOUT", 0) and "no step was saved" in log


def test_a_bundle_is_requeued_on_sigusr1(cluster, tmp_path):
    copy_bundle(tmp_path)
    command = "monai-ddp bundle run --requeue --config_file configs/train.json --epochs 20"
    job = Submitted(cluster, tmp_path, re.sub("monai-ddp run.*", command, ONE_NODE))
    wait_until(lambda: any(tmp_path.glob("eval/ddp_ext/resume/epoch_000001*")) or job.has_ended())
    cluster("scancel", "--batch", "--signal=USR1", job.id)
    state, restarts, log = job.ended()
    assert (state, restarts) == ("COMPLETED", 1) and "Resuming after" in log


def test_a_job_that_may_not_be_requeued_is_refused(cluster, tmp_path):
    state, _, log = Submitted(cluster, tmp_path, ONE_NODE, "--no-requeue").ended()
    assert state == "FAILED" and "Add `#SBATCH --requeue`" in log
