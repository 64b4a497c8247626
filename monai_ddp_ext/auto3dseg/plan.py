"""What the workers of an algo are told, beyond their command."""

import json
import os
from dataclasses import asdict, dataclass

from monai_ddp_ext.options import Mode, StorePolicy

_VARIABLE = "MONAI_DDP_AUTO3DSEG"


@dataclass(frozen=True)
class Plan:
    algo_folder: str
    mode: Mode
    store: StorePolicy
    memory: tuple[int, int] | None
    """Free and total bytes of the job's tightest GPU, if known."""

    def environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def inherited(cls) -> "Plan":
        return cls(**json.loads(os.environ[_VARIABLE]))
