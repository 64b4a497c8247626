"""Tell the supervisor of the progress of a loop that has no events."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from monai_ddp_ext import patches
from monai_ddp_ext.launch import heartbeat
from monai_ddp_ext.status import progress


class Heartbeat:
    """Sends one at each optimizer step, and all through a validation, where one case can take minutes."""

    def __init__(self, after_step: Callable[[], None] = lambda: None) -> None:
        self._pid, self._phase, self._after_step = os.getpid(), "", after_step
        patches.install("template_heartbeat", register_optimizer_step_post_hook, self._stepped)
        patches.install("template_heartbeat", register_module_forward_pre_hook, self._before_forward)

    def send(self, phase: str) -> None:
        if os.getpid() == self._pid:  # transforms run modules too, in forked loader processes
            self._phase = phase
            heartbeat(phase)

    def _stepped(self, *_: Any) -> None:
        self.send("train")
        self._after_step()

    def _before_forward(self, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if not torch.is_grad_enabled():
            self.send("validate")
        elif self._phase != "train":
            progress.start_clock()
            self.send("train")
