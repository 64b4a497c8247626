"""Errors that only say that something else failed."""

from monai_ddp_ext.diagnose.logs.patterns import config, transforms
from monai_ddp_ext.diagnose.logs.patterns.pattern import LAUNCHER, WRAPPER, ErrorPattern

WORKER_DIED = ErrorPattern(
    WRAPPER,
    r"DataLoader worker \(pid.{0,200}\) exited unexpectedly|^(_?queue\.)Empty\b|BrokenProcessPool"
    r"|background workers? (are no longer alive|is 6 feet under)|abort.event was set"
    r"|process in the process pool was terminated abruptly",
    alone="unknown",
    remedy="This error only says that a background worker died. Look above it for that worker's own error, or train "
    "once with num_workers=0. If there is none, RAM or /dev/shm ran out: see `dmesg`, and use fewer workers.",
)
PIN_MEMORY_DIED = ErrorPattern(
    WRAPPER,
    r"Pin memory thread exited",
    alone="open_files",
    remedy="The loader's pin-memory thread mostly dies of too many open files. Raise the limit (ulimit -n 65536; "
    "docker run --ulimit nofile=65536), lower num_workers, or set pin_memory=False, which also shows any other error.",
)

PATTERNS = (
    WORKER_DIED,
    PIN_MEMORY_DIED,
    ErrorPattern(WRAPPER, r"^(RuntimeError:? ?)+($|\s\s)"),  # another worker's output has taken the message's place
    ErrorPattern(LAUNCHER, r"subprocess call error -?\d+|returned non-zero exit status|^SystemExit\b"),
    ErrorPattern(WRAPPER, r"applying transform", alone="transform_failed", remedy=transforms.advice),
    ErrorPattern(WRAPPER, config.NOT_INSTANTIATED, alone="config_error", remedy=config.check_arguments),
    ErrorPattern(
        WRAPPER,
        r"Caught \w+ in (DataLoader worker|replica|pin memory)|Failed to evaluate ConfigExpression"
        r"|^[\w.]*ExceptionGroup\b",
        remedy="This error only wraps another. Look for the first traceback of the chain, in the whole log.",
    ),
)
