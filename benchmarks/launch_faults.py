"""The seeded fault test at length: `python benchmarks/launch_faults.py [--rounds 200] [--seed 0]`.

Each round trains on 2 or 3 CPU workers and strikes one of them. It passes if the report names that rank and the right
cause, and no process is left.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.launch import faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the workers' tracebacks
    sys.stderr = sys.stdout

    failures, delays = 0, defaultdict(list)
    for number, round_ in enumerate(faults.rounds(args.seed, args.rounds), 1):
        with tempfile.TemporaryDirectory() as folder:
            wrong, seconds = faults.play(round_, Path(folder))
        failures += bool(wrong)
        delays[round_.fault].append(seconds)
        print(f"{number:3} {round_} {seconds:.1f} s: {'; '.join(wrong) or 'right'}", flush=True)

    print(f"\n{args.rounds - failures} of {args.rounds} rounds right. Seconds from the fault to the report:")
    for fault, seconds in delays.items():
        note = f" (includes the hang timeout of {faults.HANG_TIMEOUT})" * (fault == "SIGSTOP")
        print(f"  {fault:10} median {statistics.median(seconds):.1f}, longest {max(seconds):.1f}{note}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
