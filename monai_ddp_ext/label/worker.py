"""One worker of a MONAI Label training: `python -m monai_ddp_ext.label.worker ASSIGNMENT`."""

import logging
import pickle
import sys
from pathlib import Path

from monai_ddp_ext.label.assignment import Assignment


def main(path: Path) -> None:
    logging.basicConfig(level=logging.INFO, format="[%(asctime)s] [%(levelname)s] (%(name)s) - %(message)s", force=True)
    assignment: Assignment = pickle.loads(path.read_bytes())
    assignment.task._work(assignment, path.with_suffix(".result"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
