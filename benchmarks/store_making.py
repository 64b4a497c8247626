"""Large file stores for the store benchmarks, and the timing of one command."""

import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

EXPERIMENT = "581234567890123456"
KEYS = ("train_loss", "train_mean_dice", "val_mean_dice", "lr", "val/spleen")
ENV = {**os.environ, "MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}
OURS = (sys.executable, "-m", "monai_ddp_ext", "mlflow")


def make_store(root: Path, runs: int, points: int) -> Path:
    """`points` in all, as MLflow writes them: full-precision values, and runs that follow one another."""
    rng, clock = random.Random(0), 1_700_000_000_000
    experiment = root / EXPERIMENT
    (root / ".trash").mkdir(parents=True)
    experiment.mkdir()
    (experiment / "meta.yaml").write_text(
        f"artifact_location: {experiment.as_uri()}\ncreation_time: {clock}\nexperiment_id: '{EXPERIMENT}'\n"
        f"last_update_time: {clock}\nlifecycle_stage: active\nname: spleen\n"
    )
    steps = points // runs // len(KEYS)
    for index in range(runs):
        run_id = f"{rng.getrandbits(128):032x}"
        run = experiment / run_id
        for folder in ("artifacts", "metrics/val", "params", "tags"):
            (run / folder).mkdir(parents=True)
        (run / "meta.yaml").write_text(
            f"artifact_uri: {run.as_uri()}/artifacts\nend_time: {clock + 250 * steps}\nentry_point_name: ''\n"
            f"experiment_id: '{EXPERIMENT}'\nlifecycle_stage: active\nrun_id: '{run_id}'\nrun_name: run_{index}\n"
            f"run_uuid: '{run_id}'\nsource_name: ''\nsource_type: 4\nsource_version: ''\nstart_time: {clock}\n"
            "status: 3\ntags: []\nuser_id: lab\n"
        )
        (run / "params" / "max_epochs").write_text("100")
        (run / "tags" / "mlflow.runName").write_text(f"run_{index}")
        for key in KEYS:
            with (run / "metrics" / key).open("w") as metric:
                metric.writelines(f"{clock + 250 * step} {rng.random()} {step}\n" for step in range(steps))
        clock += 250 * steps + 1000
    return root


@dataclass
class Cost:
    seconds: float
    cpu_seconds: float
    megabytes: float
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s ({self.cpu_seconds:.2f} s of CPU), {self.megabytes:.0f} MB"


def measure(*command: object) -> Cost:
    """Wall time with start-up, and the peak memory of the process and its children together."""
    with tempfile.TemporaryFile("w+") as output:
        began, spent, peak = time.perf_counter(), sum(os.times()[2:4]), 0
        process = psutil.Popen([str(word) for word in command], env=ENV, stdout=output, stderr=subprocess.STDOUT)
        sampled = 0.0
        while process.poll() is None:
            if time.perf_counter() - sampled > 0.1:
                sampled = time.perf_counter()
                try:
                    peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children(recursive=True))))
                except psutil.NoSuchProcess:
                    continue
            time.sleep(0.005)
        seconds = time.perf_counter() - began
        output.seek(0)
        text = output.read()
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{text}")
    return Cost(seconds, sum(os.times()[2:4]) - spent, peak / 1e6, text)
