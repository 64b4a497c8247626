"""Peak memory and time of `monai-ddp explain` on large logs, beside `grep` on the same file.

Usage: python benchmarks/explain_large_log.py [MEGABYTES]. Exits with 1 if a cause is missed or 200 MB is passed,
or if fewer than 50 MB are read in a second of CPU time, which a busy machine changes less than the wall clock.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

LIMIT_MB, LEAST_MB_A_SECOND = 200, 50
STEP = (
    "[2025-03-02 10:00:00,001] [77] [INFO] (SupervisedTrainer:259) - Epoch: 1/900, Iter: 7/99 -- train_loss: 0.5123\n"
)
HANDLED = "Traceback (most recent call last):\n  File \"net.py\", line 4, in preview\n    show()\nKeyError: 'image'\n"
FAILURE = "\n[rank1]: Traceback (most recent call last):\n[rank1]: torch.OutOfMemoryError: CUDA out of memory.\n"
KINDS = {
    "training steps": STEP,
    "progress bars, no line end": "\r 40%|####      | 4/10 [00:02<00:03,  1.9it/s]",
    "one escaped string": STEP.replace("\n", "\\n"),
    "a handled error every 50,000 steps": HANDLED + STEP * 50_000,
    "MeanAbsoluteError on every line": STEP.replace("train_loss", "MeanAbsoluteError"),
    "the same, beside ever new file names": "".join(
        f"{uuid.UUID(int=case * 7**40 % 2**128)}.nii.gz val_MeanAbsoluteError: 0.{case} timeout=30 signal_to_noise: 9\n"
        for case in range(20_000)
    ),
    "a logged error at every step": STEP + "[ERROR] (preview:4) - OSError: no display for step 7\n",
}


def measure(*command: str) -> tuple[str, float, float, float]:
    """The output, the wall time, the CPU time and the peak memory."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return output, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main(megabytes: int) -> bool:
    passed = True
    for kind, unit in KINDS.items():
        with tempfile.TemporaryDirectory() as folder:
            path, piece = Path(folder, "log"), unit * (10**6 // len(unit) + 1)
            with path.open("w", newline="") as log:
                log.writelines(piece for _ in range(megabytes * 10**6 // len(piece) + 1))
                log.write(FAILURE)
            output, seconds, cpu, peak = measure(sys.executable, "-m", "monai_ddp_ext", "explain", "--json", str(path))
            speed = path.stat().st_size / 1e6 / cpu
            _, _, grep_cpu, grep_peak = measure("grep", "-cE", "Error|Traceback|signal", str(path))
        found = json.loads(output)
        passed &= (found["cause"], found["rank"]) == ("gpu_out_of_memory", 1) and peak < LIMIT_MB
        passed &= speed >= LEAST_MB_A_SECOND
        print(
            f"{kind}: {found['cause']}, {speed:.0f} MB/s ({cpu:.1f} s of CPU, {seconds:.1f} s in all), {peak:.0f} MB; "
            f"grep {grep_cpu:.1f} s of CPU, {grep_peak:.0f} MB"
        )
    return passed


if __name__ == "__main__":
    sys.exit(not main(int(sys.argv[1]) if sys.argv[1:] else 1000))
