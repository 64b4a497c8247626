"""Run a function on several gloo ranks. They are forked, so none pays for importing MONAI again."""

import datetime
import multiprocessing
import pickle
import tempfile
import traceback
from pathlib import Path

import torch.distributed as dist


def _rank(function, arguments, rank, world, folder, seconds):
    try:
        dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=seconds), world, rank)
        outcome = function(*arguments)
    except Exception:
        outcome = RuntimeError(traceback.format_exc())
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))


def on_ranks(world, function, *arguments, seconds=120):
    """Each rank's result or error; None for a rank that died."""
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        ranks = [
            context.Process(target=_rank, args=(function, arguments, rank, world, folder, seconds))
            for rank in range(world)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(300)
            process.kill()
        results = [Path(folder, str(rank)) for rank in range(world)]
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in results]
