"""A worker whose `Training.main` is a function: `python -m monai_ddp_ext.training.worker FILE`."""

import os
import pickle
import sys
from dataclasses import replace
from pathlib import Path

from monai_ddp_ext.training.context import WorkerContext

RESULT = ".result"


def main(path: Path) -> None:
    function, fingerprint = pickle.loads(path.read_bytes())
    value = function(replace(WorkerContext.inherited(), fingerprint=fingerprint))
    if os.environ["RANK"] == "0":
        path.with_suffix(RESULT).write_bytes(pickle.dumps(value))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
