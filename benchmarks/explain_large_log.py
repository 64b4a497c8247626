"""Peak memory and time of `monai-ddp explain` on large logs, beside `grep` on the same file.

Usage: python benchmarks/explain_large_log.py [MEGABYTES]. Exits with 1 if a cause is missed or 200 MB is passed.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LIMIT_MB = 200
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
}


def measure(*command: str) -> tuple[str, float, float]:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return output, time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def main(megabytes: int) -> bool:
    passed = True
    for kind, unit in KINDS.items():
        with tempfile.TemporaryDirectory() as folder:
            path, piece = Path(folder, "log"), unit * (10**6 // len(unit) + 1)
            with path.open("w", newline="") as log:
                log.writelines(piece for _ in range(megabytes * 10**6 // len(piece) + 1))
                log.write(FAILURE)
            output, seconds, peak = measure(sys.executable, "-m", "monai_ddp_ext", "explain", "--json", str(path))
            _, grep_seconds, grep_peak = measure("grep", "-cE", "Error|Traceback|signal", str(path))
        found = json.loads(output)
        passed &= (found["cause"], found["rank"]) == ("gpu_out_of_memory", 1) and peak < LIMIT_MB
        print(
            f"{kind}: {found['cause']} in {seconds:.1f} s, {peak:.0f} MB; grep {grep_seconds:.1f} s, {grep_peak:.0f} MB"
        )
    return passed


if __name__ == "__main__":
    sys.exit(not main(int(sys.argv[1]) if sys.argv[1:] else 1000))
