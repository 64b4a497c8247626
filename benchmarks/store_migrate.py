"""`monai-ddp mlflow migrate` beside `mlflow migrate-filestore`, on the same million points.

Goals: 5 times as fast, with start-up and our verification; with --scale, linear time and under 300 MB.
"""

import argparse
import os
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from store_making import OURS, make_store, measure

POINTS, RUNS = 1_000_000, 20


def count_points(database: Path) -> int:
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute("SELECT count(*) FROM metrics").fetchone()[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", action="store_true", help="also 10 million points, and 1,000 and 10,000 small runs")
    parser.add_argument("--no-peer", action="store_true", help="skip migrate-filestore, which takes minutes")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        store, database = make_store(Path(scratch, "mlruns"), RUNS, POINTS), Path(scratch, "ours.db")
        ours = measure(*OURS, "migrate", store, "--to", database)
        assert count_points(database) == POINTS
        print(
            f"1 million points: migrate {ours}; again {measure(*OURS, 'migrate', store, '--to', database)}", flush=True
        )
        if not options.no_peer:
            target = Path(scratch, "theirs.db")
            stock = (sys.executable, "-m", "mlflow", "migrate-filestore")
            peer = measure(*stock, "--source", store, "--target", f"sqlite:///{target}")
            assert count_points(target) == POINTS
            print(f"migrate-filestore {peer}")
            print(
                f"{peer.seconds / ours.seconds:.1f} times as fast (goal: 5); load {os.getloadavg()[0]:.1f}", flush=True
            )
        for runs, points in ((RUNS, 10 * POINTS), (1_000, 50_000), (10_000, 500_000)) if options.scale else ():
            shutil.rmtree(store)
            database.unlink()
            cost = measure(*OURS, "migrate", make_store(store, runs, points), "--to", database)
            assert count_points(database) == points
            print(f"{points:,} points in {runs:,} runs: {cost}", flush=True)


if __name__ == "__main__":
    main()
