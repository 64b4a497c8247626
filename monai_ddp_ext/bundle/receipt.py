"""How the supervising process learns that a trainer ran to its end: workers can exit with 0 without one."""

import os
from pathlib import Path

VARIABLE = "MONAI_DDP_BUNDLE_RECEIPT"


def note_trained(checkpoints: Path) -> None:
    """In rank 0. `checkpoints` is the folder that has served its purpose once the whole job has finished."""
    if path := os.environ.get(VARIABLE):
        with open(path, "ab") as file:
            file.write(os.fsencode(checkpoints) + b"\0")


def trained(receipt: Path) -> list[Path]:
    """The checkpoint folders of the trainers that ran to their end."""
    return [Path(os.fsdecode(name)) for name in receipt.read_bytes().split(b"\0")[:-1]] if receipt.exists() else []
