"""Start the processes of one check, end them at its time limit, and read what they leave."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tests.gpu import ROOT

_OTHER_JOBS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MLFLOW_TRACKING_URI", "PYTHONDONTWRITEBYTECODE")
_GRACE = 3  # seconds in which a supervisor can still report where its workers stood


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


def expect(condition, otherwise):
    if not condition:
        raise Failed(otherwise)


def environment(cache, site=None):
    env = {name: value for name, value in os.environ.items() if name not in _OTHER_JOBS}
    env["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, [ROOT, site, env.get("PYTHONPATH")])))
    if site:  # Dozens of processes import torch, whose own folder may be read-only and without bytecode.
        env["PYTHONPYCACHEPREFIX"] = str(cache / "bytecode")
    env |= {"PYTHONUNBUFFERED": "1", "MLFLOW_DISABLE_TELEMETRY": "true", "XDG_STATE_HOME": str(cache / "state")}
    return {"NCCL_DEBUG": "WARN", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **env}


def sharing(env, gpu):
    """The environment in which two ranks share this GPU. A rehearsal goes the same way, with None."""
    env = {**env, "PYTHONPATH": f"{Path(__file__).with_name('one_gpu')}{os.pathsep}{env['PYTHONPATH']}"}
    if gpu:
        env.pop("CUDA_VISIBLE_DEVICES", None)
    return {**env, "GPU_KIT_SHARED_GPU": f"GPU-{gpu['uuid']}" if gpu else ""}


@dataclass
class Job:
    """`machine` is what `machine.py` found; without GPUs in it, this is a rehearsal."""

    folder: Path
    env: dict
    deadline: float
    machine: dict

    @property
    def on_gpu(self):
        return bool(self.machine["gpus"])

    @property
    def gpus(self):
        """Reversed, so that a rank is never right as a GPU's number."""
        return "1,0" if self.on_gpu else "cpu"

    def python(self, *words, ranks=False, env=None):
        """Run `python -m WORDS` and return its exit code. `ranks` says that it starts the two ranks."""
        env = {**self.env, **(env or {})}
        if ranks and len(self.machine["gpus"]) < 2:
            env = sharing(env, next(iter(self.machine["gpus"]), None))
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "output.log").open("a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            command = [sys.executable, "-m", *map(str, words)]
            process = subprocess.Popen(command, cwd=self.folder, env=env, start_new_session=True, **streams)
        try:
            return process.wait(max(0, self.deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            raise Failed("ran out of time") from None
        finally:
            if process.poll() is None:
                _end(process)

    def run(self, worker, *arguments, restarts=0, hang_timeout=30, env=None):
        """Run a module of `workers` on two ranks under `monai-ddp run`, and return the report."""
        flags = ["--nproc-per-node=2", f"--gpus={self.gpus}", "--state-dir=state", "--shutdown-timeout=1"]
        flags += [f"--max-restarts={restarts}", f"--hang-timeout={hang_timeout}"]
        self.python(
            "monai_ddp_ext", "run", *flags, "-m", f"tests.gpu.workers.{worker}", *arguments, ranks=True, env=env
        )
        return self.read("state/report.json")

    def read(self, name):
        if not (self.folder / name).exists():
            raise Failed(f"no {Path(name).name}: {self.last_line()}")
        return json.loads((self.folder / name).read_text())

    def last_line(self):
        return (self.folder / "output.log").read_text(errors="replace").strip().rpartition("\n")[2]

    def results(self, report):
        """What each rank recorded in a job that must have finished, on the back end and the GPUs that it was given."""
        expect(report["status"] == "finished", f"{report['cause']} on rank {report['rank']}: {report['evidence']}")
        results = [self.read(f"rank{rank}.json") for rank in range(2)]
        uuids = [gpu["uuid"] for gpu in self.machine["gpus"][:2]] or [None]
        for rank, (result, uuid) in enumerate(zip(results, [uuids[-1], uuids[0]], strict=True)):
            expect(result["backend"] == ("nccl" if self.on_gpu else "gloo"), f"rank {rank} used {result['backend']}")
            expect(result["uuid"] == uuid, f"rank {rank} was not on the device that it was given")
        return results


def _end(process):
    """Workers have process groups of their own, and the supervisor that should end them is what is being tested."""
    import psutil  # from the wheels

    family = []
    with suppress(psutil.NoSuchProcess):
        family = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE)
    for member in [process, *family]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    with suppress(subprocess.TimeoutExpired):  # A process inside a hung driver does not die.
        process.wait(1)
