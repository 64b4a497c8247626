"""What a worker does before it runs a template's script, which it leaves unedited."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from monai.auto3dseg.utils import datafold_read
from monai.bundle import ConfigParser

from monai_ddp_ext.atomic import replacing
from monai_ddp_ext.auto3dseg.best import BestModel, is_best
from monai_ddp_ext.auto3dseg.command import Command
from monai_ddp_ext.auto3dseg.distribution import take_over_distribution
from monai_ddp_ext.auto3dseg.fingerprint import configs_fingerprint
from monai_ddp_ext.auto3dseg.heartbeat import Heartbeat
from monai_ddp_ext.auto3dseg.inversion import invert_geometry_only
from monai_ddp_ext.auto3dseg.loop import Loop
from monai_ddp_ext.auto3dseg.nan import NanWatch
from monai_ddp_ext.auto3dseg.optimizers import Optimizers
from monai_ddp_ext.auto3dseg.restart import Restart, can_continue_from, plan_restart, with_settings
from monai_ddp_ext.auto3dseg.snapshots import Snapshots
from monai_ddp_ext.auto3dseg.torch_view import show_to, torch_views
from monai_ddp_ext.auto3dseg.tracker import Tracker
from monai_ddp_ext.data.cases import as_case
from monai_ddp_ext.data.check import warn_of_cases
from monai_ddp_ext.data.skipping import without_skipped
from monai_ddp_ext.devices import worker_device
from monai_ddp_ext.instrument.run_tags import tag_runs
from monai_ddp_ext.status import progress
from monai_ddp_ext.training.context import WorkerContext
from monai_ddp_ext.training.record import TrainingRecord


def prepare() -> None:
    context, command, device = WorkerContext.inherited(), Command.parse(sys.argv), worker_device()
    folder, rank, pid = Path(context.extra["algo_folder"]), int(os.environ["RANK"]), os.getpid()
    state_dir, config, options = context.state_dir, command.config(), context.options
    record = TrainingRecord.read(state_dir) or TrainingRecord()

    if rank == 0:
        _look_at_cases(config, checks=options.cases != "off")

    restart, snapshots, best = Restart(), Snapshots(state_dir), BestModel(folder, state_dir)
    if context.attempt or record.saved:
        saved = [_within(folder, name) for name in record.saved]
        restart = plan_restart(command, config, [folder / name for name in saved], snapshots.latest())
        if rank == 0:
            best.restart(saved)
            restart.complete_progress()
            if not restart.state:
                snapshots.clear()
            print(restart, flush=True)
    optimizers = Optimizers(restart.state, continues=restart.epoch is not None)
    settings = dict(_on_cpu(config.get()) if device.type == "cpu" else ()) | restart.settings
    sys.argv[:] = with_settings(command, config, settings, state_dir / "restart.json").argv

    # Steps that begin again at 0 need a run of their own.
    suffix = f" (restart {context.attempt})" * bool(context.attempt) + f" (worker {rank})" * bool(rank)
    tracker = Tracker(
        options.store, suffix, restart.state.get("run", record.run) if restart.epoch is not None and rank == 0 else None
    )
    if options.store != "off":
        tracker.install()

    @contextmanager
    def recording(path: Path, content: Any) -> Iterator[None]:
        if rank != 0 or os.getpid() != pid:
            yield
            return
        name = _within(folder, str(path))
        if is_best(name):
            best.before_save(name)
        yield
        record.saved = [*(other for other in record.saved if other != name), name]
        record.run = tracker.state()
        record.fingerprint |= configs_fingerprint(folder)
        record.write(state_dir)
        progress.saved(name)
        if can_continue_from(config, path, content):
            snapshots.save(content, path.stat().st_size, lambda: {**optimizers.state(), "run": record.run})

    if rank == 0:
        best.watch()
    take_over_distribution(device, options.mode, tracker.tag)
    heartbeat = Heartbeat(Loop(folder, config, continues=restart.epoch is not None).after_step)
    save = _atomic_save(heartbeat, NanWatch() if rank == 0 else None, recording)
    show_to(folder, torch_views(device, int(os.environ["WORLD_SIZE"]), context.extra["memory"], save))
    invert_geometry_only()


def _look_at_cases(config: ConfigParser, checks: bool) -> None:
    with suppress(Exception):  # A template with other keys, or a data list that it will refuse itself.
        keys = ("data_list_file_path", "data_file_base_dir", "fold")
        training, validation = map(without_skipped, datafold_read(*map(config.get_parsed_content, keys)))
        batch_size = config.get("batch_size") or config.get("num_images_per_batch")
        tag_runs([*map(as_case, training)], [*map(as_case, validation)], int(os.environ["WORLD_SIZE"]), batch_size)
        # A template may map other values to its classes, and then lists them in class_index.
        classes = None if config.get("class_index") else config.get("output_classes")
        if checks:
            warn_of_cases(training, validation, range(classes) if isinstance(classes, int) else None)


def _within(folder: Path, name: str) -> str:
    """Relative to the algo's folder if it lies there, or in a folder of that name: the work folder may have moved."""
    _, found, inside = Path(name).as_posix().rpartition(f"/{folder.name}/")
    return inside if found else name


def _atomic_save(
    heartbeat: Heartbeat, nan: NanWatch | None, recording: Callable[[Path, Any], AbstractContextManager[None]]
) -> Callable[..., None]:
    """`torch.save`, so that a kill leaves the old checkpoint or the whole new one."""

    def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(f, str | os.PathLike) or (os.path.exists(f) and not os.path.isfile(f)):
            return torch.save(obj, f, *args, **kwargs)
        if nan:
            nan.check(f"before saving {Path(f).name}")
        heartbeat.send("save")
        path = Path(os.path.abspath(f))
        with recording(path, obj), replacing(path.resolve()) as partial, partial.open("wb") as stream:
            torch.save(obj, stream, *args, **kwargs)

    return save


def _on_cpu(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """The config's expressions that make a CUDA device whether or not there is one, changed to the CPU."""
    if isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _on_cpu(inner, f"{key}#{name}" if key else str(name))
    elif isinstance(value, str) and value.startswith("$"):
        changed, found = re.subn(r"""torch\.device\(["']cuda(:\d+)?["']\)""", "torch.device('cpu')", value)
        if found:
            yield key, changed
