"""`monai-ddp run --mode` and `--resume`, in the worker of an unedited script. No library is imported before it does."""

import json
import logging
import os
from dataclasses import asdict, dataclass
from functools import wraps
from itertools import count
from types import ModuleType
from typing import Any

from monai_ddp_ext import notices, patches
from monai_ddp_ext.after_import import after_import
from monai_ddp_ext.instrument.stock_ddp import replace_ddp
from monai_ddp_ext.variables import SCRIPT_FLAGS

logger = logging.getLogger(__name__)

_USE_RESUMABLE = "A hand-written loop needs monai_ddp_ext.Resumable, and a plain Ignite engine a ResilienceHandler."


@dataclass(frozen=True)
class ScriptFlags:
    mode: str | None = None
    saves: bool = False

    def for_job(self) -> dict[str, Any]:
        """Fields of `Job`. Without a flag there are none, and the script is left as it is."""
        fields = {"instrument": f"{__name__}:Instrumented", "env": {SCRIPT_FLAGS: json.dumps(asdict(self))}}
        return fields if self.mode or self.saves else {}


class Instrumented:
    """The context that the script runs in. It says so if a flag found nothing to act on."""

    def __init__(self) -> None:
        self._flags = ScriptFlags(**json.loads(os.environ.pop(SCRIPT_FLAGS)))
        self._pid, self._speaks = os.getpid(), os.environ["RANK"] == "0"
        self._lacks_ddp = bool(self._flags.mode) and os.environ["WORLD_SIZE"] != "1"
        self._lacks_checkpoints = self._flags.saves

    def __enter__(self) -> None:
        if self._flags.mode:
            replace_ddp(self._flags.mode, self._on_ddp)
        if self._flags.saves:
            notices.send_with(self._on_notice)
            after_import("monai.engines.workflow", _save_trainers)
            if self._speaks:
                after_import("torch.optim.optimizer", self._watch_steps)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        has_failed = error is not None and not (isinstance(error, SystemExit) and error.code in (0, None))
        if has_failed or not self._speaks or os.getpid() != self._pid:
            return
        if self._lacks_ddp:
            notices.send(warning="--mode changed nothing: the script built no DistributedDataParallel of torch's.")
        if self._lacks_checkpoints:
            notices.send(warning=f"--resume saved nothing: the script ran no MONAI trainer. {_USE_RESUMABLE}")

    def _on_ddp(self, _: object) -> None:
        self._lacks_ddp = False

    def _on_notice(self, notice: dict[str, Any]) -> None:
        if "continues_earlier_job" in notice:  # from any training that has checkpoints
            self._lacks_checkpoints = False

    def _watch_steps(self, module: ModuleType) -> None:
        has_warned = False

        def before_step(*_: Any) -> None:
            nonlocal has_warned
            if self._lacks_checkpoints and not has_warned:
                has_warned = (
                    True  # Not for the closing lines: a trainer may yet follow, as after a search for the rate.
                )
                logger.warning("--resume does not save these steps, which no MONAI trainer runs. %s", _USE_RESUMABLE)

        patches.install("script_step", module.register_optimizer_step_pre_hook, before_step)


def _save_trainers(module: ModuleType) -> None:
    stock, numbers = module.Workflow.run, count()

    @wraps(stock)
    def run(engine: Any, *args: Any, **kwargs: Any) -> Any:
        from monai.engines import Trainer

        if not isinstance(engine, Trainer):
            return stock(engine, *args, **kwargs)
        from monai_ddp_ext.instrument.script_trainers import saved

        with saved(engine, next(numbers)):
            return stock(engine, *args, **kwargs)

    patches.install("script_trainer", setattr, module.Workflow, "run", run)
