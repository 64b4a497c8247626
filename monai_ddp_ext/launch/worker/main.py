"""A worker's entry: run the script as `python` would, and report the error that ends it before anyone else notices."""

import atexit
import builtins
import faulthandler
import os
import pkgutil
import random
import runpy
import signal
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from importlib import import_module
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

from monai_ddp_ext import notices
from monai_ddp_ext.after_import import after_import
from monai_ddp_ext.compat import ignite as ignite_compat
from monai_ddp_ext.launch import protocol
from monai_ddp_ext.launch.worker import garbage, heartbeat, stack_reporter, time_limit
from monai_ddp_ext.status import progress
from monai_ddp_ext.tracking.credentials import redact_output
from monai_ddp_ext.variables import DEVICE, EXAMINER, INSTRUMENT, PRELOAD, SEED, SETUP


def main() -> None:
    pid, end = os.getpid(), heartbeat.supervisor() or heartbeat.message_file()
    assert end, "a worker is started by `supervise`"
    faulthandler.enable(2)  # for all threads, since one that crashes in gloo has no stack to show
    if isinstance(end, Path):
        from monai_ddp_ext.launch.unsupervised import end_with_parent

        end_with_parent()
    else:
        stack_reporter.start(end)
    notices.send_with(lambda notice: protocol.post(end, kind="notice", notice=notice))
    time_limit.stop_before_limit()
    progress.connect()
    atexit.register(_let_gloo_finish)
    examine: Callable[[BaseException], None] | None = None

    def report(error: BaseException) -> None:
        protocol.post(end, kind="examining", is_on=examine is not None)
        protocol.post(end, kind="error", error=stack_reporter.describe(error))
        if not isinstance(error, SystemExit):
            _print(error)
        if examine:
            examine(error)
            protocol.post(end, kind="examining", is_on=False)

    def fail(error: BaseException) -> None:
        """For a thread. The main thread may be waiting for it, or would go on as though its data had ended."""
        if os.getpid() == pid:
            report(error)
            os._exit(1)
        _print(error)

    garbage.install()
    after_import(ignite_compat.NATIVE_MODEL, ignite_compat.set_up_without_collectives)
    redact_output()
    if examiner := os.environ.pop(EXAMINER, None):
        examine = pkgutil.resolve_name(examiner)(fail)
    if preload := os.environ.pop(PRELOAD, None):
        pkgutil.resolve_name(preload)()
    instrument = os.environ.pop(INSTRUMENT, None)
    try:
        with pkgutil.resolve_name(instrument)() if instrument else nullcontext():
            _run(sys.argv[1:])
    except BaseException as error:
        if os.getpid() != pid or (isinstance(error, SystemExit) and error.code in (0, None)):
            raise
        error.__traceback__ = _without_our_frames(error.__traceback__)
        report(error)
        if isinstance(error, SystemExit):
            raise
        raise SystemExit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1) from None
    finally:
        if os.getpid() == pid:
            protocol.post(end, kind="returned", collectives=stack_reporter.collectives())


def _let_gloo_finish() -> None:
    """Its threads free the last collective's tensors, and abort the process if Python has begun to shut down."""
    if "torch.distributed" in sys.modules:
        time.sleep(0.05)


def _run(argv: list[str]) -> None:
    script = sys.modules["__main__"] = ModuleType("__main__")
    vars(script).update(__builtins__=builtins, __annotations__={})
    target, is_module = os.path.abspath(argv[0]), argv[0] == "-m"
    is_archive = not is_module and pkgutil.get_importer(target) is not None  # a folder or zip file with a __main__.py
    sys.argv = ["-m", *argv[2:]] if is_module else argv
    if is_archive:
        sys.path.insert(0, target)
    elif not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(target)))

    _prepare()
    if is_module or is_archive:
        runpy._run_module_as_main(argv[1] if is_module else "__main__", is_module)  # type: ignore[attr-defined]
    else:
        loader = SourceFileLoader("__main__", target)
        vars(script).update(__file__=target, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(target), target, "exec", dont_inherit=True), vars(script))


def _prepare() -> None:
    if seed := os.environ.pop(SEED, None):
        _seed_generators(int(seed) + int(os.environ["RANK"]))
    if setup := os.environ.pop(SETUP, None):
        from monai_ddp_ext.devices import worker_device

        worker_device()
        module, _, function = setup.partition(":")
        getattr(import_module(module), function)()
    elif os.environ.get(DEVICE) in ("cuda", "own"):
        from monai_ddp_ext.devices.deferred import bind_when_cuda_starts

        bind_when_cuda_starts()


def _seed_generators(seed: int) -> None:
    """A restart then draws what the first attempt drew, such as a random split. The script's own seeds come later."""
    random.seed(seed)
    after_import("numpy.random", lambda module: module.seed(seed))
    after_import("torch", lambda module: module.manual_seed(seed))


def _without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    while trace and trace.tb_frame.f_code.co_filename == __file__:
        trace = trace.tb_next
    return trace


def _print(error: BaseException) -> None:
    """Print the traceback, unless it only shows that the user pressed Ctrl-C or that another worker died."""
    if isinstance(error, KeyboardInterrupt):
        return
    with suppress(OSError, MemoryError):  # the error may be that nothing more can be opened
        from monai_ddp_ext.diagnose.job.records import Raised

        raised = Raised.from_dict(stack_reporter.describe(error, with_source=False))
        if raised.is_secondary and raised.is_from_group and raised.handled is None:
            print(f"Worker {os.environ.get('RANK')} lost its connection to another worker.", file=sys.stderr)
            garbage.hurry_exit()
            return
    sys.excepthook(type(error), error, error.__traceback__)
