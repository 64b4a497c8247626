"""`monai-ddp mlflow check` beside MLflow's `search_runs`, on the same 2 million points.

Goals: 8 times as fast, counting our start-up but not MLflow's; with --scale, linear time and under 300 MB.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from store_making import EXPERIMENT, OURS, make_store, measure

POINTS, RUNS, ROUNDS = 2_000_000, 40, 3
PEER = """
import sys, time, mlflow
client = mlflow.MlflowClient(sys.argv[1])
began = time.perf_counter()
runs = client.search_runs([sys.argv[2]])
print(len(runs), time.perf_counter() - began)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", action="store_true", help="also 20 million points, and 1,000 and 10,000 small runs")
    scale = parser.parse_args().scale
    with tempfile.TemporaryDirectory() as scratch:
        store = make_store(Path(scratch, "mlruns"), RUNS, POINTS)
        ours, theirs = [], []
        for _ in range(ROUNDS):
            ours.append(measure(*OURS, "check", store))
            runs, seconds = measure(sys.executable, "-c", PEER, store.as_uri(), EXPERIMENT).output.split()[-2:]
            assert int(runs) == RUNS and f"{POINTS:,} points" in ours[-1].output
            theirs.append(float(seconds))
        check, peer = statistics.median(cost.seconds for cost in ours), statistics.median(theirs)
        print(f"2 million points: check {check:.2f} s, {ours[0].megabytes:.0f} MB; search_runs {peer:.2f} s")
        print(f"{peer / check:.1f} times as fast (goal: 8); median of {ROUNDS}, load {os.getloadavg()[0]:.1f}")
        for runs, points in ((RUNS, 10 * POINTS), (1_000, 50_000), (10_000, 500_000)) if scale else ():
            shutil.rmtree(store)
            cost = measure(*OURS, "check", make_store(store, runs, points))
            print(f"{points:,} points in {runs:,} runs: {cost}", flush=True)


if __name__ == "__main__":
    main()
