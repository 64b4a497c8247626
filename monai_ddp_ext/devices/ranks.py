"""From a launcher's variables to a device index. A global rank is never one."""

from collections.abc import Mapping

from monai_ddp_ext.devices.gpus import MASK
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.variables import DEVICE

# Set by our supervisor: "cpu"; "cuda", the GPU at the local rank; or "own", the only one that the worker sees.

_SCHEDULER_LOCAL_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def device_index(env: Mapping[str, str], visible: int, spawn_index: int | None = None) -> int | None:
    """This worker's index among the `visible` GPUs, or None for the CPU. `spawn_index` is its place in `mp.spawn`."""
    wanted = env.get(DEVICE) or None
    if wanted == "cpu" or (visible == 0 and wanted is None):
        return None
    if visible == 0:
        raise UsageError(
            "This worker was given a GPU, but torch.cuda.is_available() is False. "
            "Install a CUDA build of torch that fits the driver, or set gpus to 'cpu'."
        )
    scheduled = next((_number(env, name) for name in _SCHEDULER_LOCAL_RANKS if env.get(name, "").strip()), None)
    local_rank = next((rank for rank in (_number(env, "LOCAL_RANK"), spawn_index, scheduled) if rank is not None), None)
    if spawn_index is not None and local_rank == 0 and env.get("LOCAL_WORLD_SIZE") == "1":
        local_rank = spawn_index  # LOCAL_RANK is that of the one launched process, which spawned the workers
    if local_rank is None:
        if visible > 1 and (_number(env, "WORLD_SIZE") or 1) > 1:
            raise UsageError(
                f"This worker sees {visible} GPUs, and nothing says which is its own: a global rank is not a GPU's "
                "number. Set LOCAL_RANK, or start it with `monai-ddp run`."
            )
        return 0
    if local_rank < visible:
        return local_rank
    # A scheduler can mask each task on its own. torchrun and mp.spawn hand all their workers the same mask.
    is_task = local_rank == scheduled and spawn_index is None and "TORCHELASTIC_RUN_ID" not in env
    if visible == 1 and (wanted == "own" or (is_task and not _tasks_share(env))):
        return 0
    raise UsageError(
        f"Local worker {local_rank} has no GPU of its own: only {visible} can be seen "
        f"({MASK} is {repr(env[MASK]) if MASK in env else 'not set'}), and workers cannot share one. "
        f"Start at most {visible} on this machine, or give the job more GPUs."
    )


def _tasks_share(env: Mapping[str, str]) -> bool:
    if "SLURM_GPUS_PER_TASK" in env or "gpu" in env.get("SLURM_TRES_PER_TASK", ""):
        return False
    return MASK not in env or env.get("SLURM_GPUS_ON_NODE") == "1"


def _number(env: Mapping[str, str], name: str) -> int | None:
    text = env.get(name, "").strip()
    if text in ("", "-1"):  # -1 is how many scripts say "not distributed"
        return None
    if not text.isdecimal():
        raise UsageError(f"{name} is '{env[name]}', but must be a whole number, 0 or more.")
    return int(text)
