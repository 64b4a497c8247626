"""What supervision costs, beside torchrun: `python benchmarks/launch_overhead.py [--pairs 7]`.

Start: from the command to the script's first line, with two workers.
Step: a small 3D convolution with an all-reduce, under each launcher in turn. Because a machine's speed drifts by more
than the goal of 1%, the supervisor's share is also counted directly: the CPU time of its two processes and of its
thread in the worker, plus the time inside `heartbeat`, as a share of the time that the steps took.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LAUNCHERS = {"torchrun": ["torch.distributed.run"], "monai-ddp run": ["monai_ddp_ext", "run"]}
START = "import os, time\nif os.environ['RANK'] == '0': print(time.time())"
STEPS = """
import json, statistics, sys, threading, time
import psutil, torch, torch.distributed as dist
from monai_ddp_ext.launch import heartbeat

def launchers_cpu():
    launchers = [each for each in psutil.Process().parents()[:2] if each.pid != int(sys.argv[2])]
    reporters = [each for each in threading.enumerate() if "stack reporter" in each.name]
    tasks = [(each.pid, thread.id) for each in launchers for thread in each.threads()]
    tasks += [("self", each.native_id) for each in reporters]
    return sum(int(open(f"/proc/{pid}/task/{task}/schedstat").read().split()[0]) for pid, task in tasks) / 1e9

dist.init_process_group("gloo")
network, batch = torch.nn.Conv3d(4, 8, 3), torch.randn(2, 4, 24, 24, 24)
steps, reporting = [], 0.0
time.sleep(1)
cpu, start = launchers_cpu(), time.perf_counter()
while (begun := time.perf_counter()) - start < 5:
    network(batch).sum().backward()
    dist.all_reduce(network.weight.grad)
    computed = time.perf_counter()
    if sys.argv[1] == "heartbeats":
        heartbeat("train")
    reporting += time.perf_counter() - computed
    steps.append(time.perf_counter() - begun)
share = (launchers_cpu() - cpu + reporting) / sum(steps)
print(json.dumps({"step": statistics.median(steps), "share": share}))
dist.destroy_process_group()
"""


def launch(launcher: str, workers: int, *script: object) -> str:
    command = [sys.executable, "-m", *LAUNCHERS[launcher], f"--nproc-per-node={workers}", *map(str, script)]
    env = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=7)
    pairs = parser.parse_args().pairs
    starts = {launcher: [] for launcher in LAUNCHERS}
    steps = {("torchrun", "silent"): [], ("monai-ddp run", "silent"): [], ("monai-ddp run", "heartbeats"): []}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TMPDIR"] = folder
        Path(folder, "start.py").write_text(START)
        Path(folder, "steps.py").write_text(STEPS)
        for _ in range(pairs):
            for launcher, seconds in starts.items():
                before = time.time()
                seconds.append(float(launch(launcher, 2, Path(folder, "start.py"))) - before)
        for _ in range(max(1, pairs // 2)):
            for (launcher, heartbeats), results in steps.items():
                results.append(json.loads(launch(launcher, 1, Path(folder, "steps.py"), heartbeats, os.getpid())))

    theirs, ours = map(statistics.median, starts.values())
    print(f"Start: torchrun {theirs:.2f} s, monai-ddp run {ours:.2f} s: {ours - theirs:+.2f} s (goal: at most +1 s)")
    medians = {
        key: [statistics.median(each[name] for each in got) for name in ("step", "share")] for key, got in steps.items()
    }
    base_step, base_share = medians["torchrun", "silent"]
    for (launcher, heartbeats), (step, share) in medians.items():
        print(
            f"Step under {launcher} ({heartbeats}): {step * 1e3:.2f} ms, {step / base_step:.3f} of torchrun's; "
            f"the launcher's share {share:.2%} ({share - base_share:+.2%}; goal: at most +1%)"
        )
    print(f"Load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
