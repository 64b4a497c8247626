"""A pinned mode: torch's own reducer does the work, and this stops it, by name, where it would fail or be wrong."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.distributed as dist

from monai_ddp_ext.ddp.agreement import Agreement, Record
from monai_ddp_ext.ddp.channels import Channels
from monai_ddp_ext.ddp.contents import Contents
from monai_ddp_ext.ddp.graph import leaves_behind
from monai_ddp_ext.ddp.observation import Step
from monai_ddp_ext.ddp.policy import objections
from monai_ddp_ext.errors import DDPExtError


class WrongMode(DDPExtError, RuntimeError):
    """The pinned mode cannot give this network's gradients. `needed` is the torch mode that can, if there is one."""

    def __init__(self, message: str, needed: str | None = None) -> None:
        super().__init__(message)
        self.needed = needed


class Guard(Agreement):
    def __init__(self, contents: Contents, record: Record, channels: Channels | None, reducer: Any) -> None:
        super().__init__(contents, record, channels)

    def complete(self, step: Step) -> None:
        assert self.record.pinned
        if found := objections(self.record.history, self.record.pinned, limit=30):
            raise WrongMode(str(found))
