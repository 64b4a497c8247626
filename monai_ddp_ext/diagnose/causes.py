"""The causes of a failed training: what each is called, what the user does, and how it is recognised."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType

from monai_ddp_ext.diagnose.logs.errors import MAX_MESSAGE, Error, ErrorReader, Weight
from monai_ddp_ext.diagnose.logs.lines import lines_of
from monai_ddp_ext.diagnose.logs.patterns import in_context, match_pattern
from monai_ddp_ext.diagnose.logs.patterns.pattern import NOT_CAUSES, SECONDARY


@dataclass(frozen=True)
class Cause:
    name: str
    summary: str
    """A phrase that completes "Training failed: ..."."""
    remedy: str
    transient: bool = False
    """Whether a restart with nothing changed can help."""
    case: str | None = None
    """The file of the case at fault, if the error names it."""


_USE_AUTO = (
    "Start the script with `monai-ddp run --mode auto`, or wrap the network in monai_ddp_ext.AutoDDP and leave its "
    "mode on auto (MONAI Label: ddp_ext.mode)."
)

_CAUSES = (
    Cause(
        "unused_parameters",
        "some parameters got no gradient, and DDP waited for them",
        f"{_USE_AUTO} With torch's own DDP, pass find_unused_parameters=True.",
    ),
    Cause(
        "ready_twice",
        "a parameter got its gradient twice in one backward pass",
        f"{_USE_AUTO} With torch's own DDP, use checkpoint(..., use_reentrant=False), and use parameters only "
        "inside forward().",
    ),
    Cause(
        "graph_changed",
        "the network took another path than before, which static_graph forbids",
        f"{_USE_AUTO} With torch's own DDP, replace static_graph=True with find_unused_parameters=True.",
    ),
    Cause("wrong_mode", "the pinned DDP mode cannot give this network's gradients", _USE_AUTO),
    Cause(
        "weights_diverged",
        "the workers' weights drifted apart",
        "Every worker must run as many backward passes, use the same optimizer settings, and load or edit weights "
        "alike.",
    ),
    Cause(
        "wrong_device",
        "a tensor or the network is on the wrong device",
        "Move the network, the loss and each batch to monai_ddp_ext.worker_device(), never to a fixed 'cuda:0' or to "
        "the global rank. Load checkpoints with map_location='cpu'. Start no more workers than there are visible GPUs.",
    ),
    Cause(
        "duplicate_gpu",
        "two workers use the same GPU",
        "Start at most one worker per GPU, and call monai_ddp_ext.worker_device() before anything else touches CUDA.",
    ),
    Cause(
        "gpu_out_of_memory",
        "out of GPU memory",
        "If another job fills this GPU (`monai-ddp doctor` shows it), train on the others. Otherwise lower the batch "
        "size or the patch size, or turn on mixed precision.",
    ),
    Cause(
        "shared_memory",
        "out of shared memory (/dev/shm)",
        "Give the container more shared memory (docker run --shm-size=16g, or --ipc=host), or lower the data "
        "loader's num_workers.",
    ),
    Cause(
        "open_files",
        "a process ran out of file descriptors",
        "Raise the limit on open files (ulimit -n 65536; docker run --ulimit nofile=65536), lower the data loader's "
        "num_workers, or call torch.multiprocessing.set_sharing_strategy('file_system').",
    ),
    Cause(
        "port_in_use",
        "the port on which the workers meet is taken",
        "Choose another --master-port, or leave it out with `monai-ddp run`, which picks a free one. A worker left "
        "over from an earlier job may hold the port.",
        transient=True,
    ),
    Cause(
        "backend_unavailable",
        "this torch cannot use the GPUs or the back end that was asked for",
        "NCCL needs Linux, an NVIDIA driver, a visible GPU and a CUDA build of torch; `monai-ddp doctor` says which is "
        "missing. Elsewhere, use the gloo back end.",
    ),
    Cause(
        "mlflow_store_damaged",
        "a file in the MLflow store is damaged",
        "Run `monai-ddp mlflow repair STORE` on the mlruns folder. It keeps every readable point, and the originals.",
    ),
    Cause(
        "mlflow_file_store_refused",
        "this version of MLflow or MONAI refuses file stores",
        "Run `monai-ddp mlflow migrate STORE --to mlflow.db` on the mlruns folder, and track to sqlite:///mlflow.db.",
    ),
    Cause(
        "database_locked",
        "another process holds the SQLite database",
        "Close the program that holds it, or give each job its own database. monai_ddp_ext.handlers.MLFlowHandler "
        "keeps training while the database is locked.",
        transient=True,
    ),
    Cause(
        "disk_full",
        "the disk is full",
        "Free space or quota where checkpoints, caches and logs go. Then run `monai-ddp mlflow check STORE`: a full "
        "disk cuts lines in a file store.",
    ),
    Cause(
        "missing_main_guard",
        "the script starts processes while it is being imported",
        'Move the code that starts training under `if __name__ == "__main__":`.',
    ),
    Cause(
        "empty_batch",
        "a worker got no data",
        "Check that the data list is not empty, and that training and validation each have at least one case per "
        "worker (a whole batch with drop_last). Otherwise use fewer workers.",
    ),
    Cause(
        "host_out_of_memory",
        "out of main memory (RAM)",
        "Each worker holds its own cache and loader processes. Lower num_workers, use PersistentDataset in place of "
        "CacheDataset (in MONAI Label, the request's dataset), or ask for more memory.",
    ),
    Cause(
        "non_finite_loss",
        "the loss or a gradient became NaN or infinite",
        "Check the images for NaN and the labels for values outside the classes. Then lower the learning rate, or "
        "turn off mixed precision.",
    ),
    Cause(
        "bad_case",
        "a case cannot be used",
        "Replace or remove that case. `monai-ddp cases check` looks at all the others.",
    ),
    Cause(
        "label_out_of_range",
        "a label has a value that is no class",
        "Classes count from 0. Correct the label, map its values with MapLabelValued, or give the network more "
        "output channels.",
    ),
    Cause(
        "transform_failed",
        "a transform failed",
        "Compare that case with one that works, and with what the transform expects: `monai-ddp cases check` shows "
        "how the cases differ.",
    ),
    Cause(
        "shape_mismatch",
        "a shape does not fit",
        "Image and label must have one shape, and the channels that the network expects. Bring the cases to a size "
        "that it takes, with a crop and SpatialPadd or DivisiblePadd.",
    ),
    Cause(
        "checkpoint_mismatch",
        "a checkpoint cannot be loaded as it is",
        "Build the network with the arguments and the MONAI release that the checkpoint was made with, and compare "
        "the file's keys with network.state_dict(). monai.networks.copy_model_state loads the layers that fit.",
    ),
    Cause(
        "version_mismatch",
        "the code does not fit the installed version of a library",
        "Install the release that the code was written for, or update the code.",
    ),
    Cause(
        "missing_package",
        "a package is not installed",
        "Install the package that the error names, in the environment that trains.",
    ),
    Cause(
        "config_error",
        "a config is wrong",
        "Correct what the error names, in the config or the data list.",
    ),
    Cause(
        "unsupported_gpu",
        "this build of torch does not support the GPU",
        "Install a build of torch that has kernels for this GPU.",
    ),
    Cause(
        "gpu_fault",
        "the GPU or its driver reported a fault",
        "Train again. If it recurs on the same GPU, look at `nvidia-smi -q` and for Xid lines in `dmesg`, and leave "
        "that GPU out. If it recurs at the same step, run with CUDA_LAUNCH_BLOCKING=1 to find the line.",
        transient=True,
    ),
    Cause(
        "interconnect",
        "the workers cannot reach each other",
        "Run `monai-ddp doctor`, then train with NCCL_DEBUG=INFO. On one machine try NCCL_P2P_DISABLE=1; on several, "
        "check the master address and the firewall, and set NCCL_SOCKET_IFNAME.",
        transient=True,
    ),
    Cause(
        "collective_mismatch",
        "the workers made different collective calls",
        "Every worker must make the same collective calls in the same order. Build and attach a handler or metric "
        "that communicates on every rank, not under `if rank == 0`.",
    ),
    Cause(
        "hang",
        "a worker stopped making progress while the others waited",
        "Every worker must run the same number of steps and the same collective calls. If one was only slow, raise "
        "the timeout. `monai-ddp run` names the worker that the others wait for, and the line where it stands.",
        transient=True,
    ),
    Cause(
        "killed",
        "a process was ended by a signal",
        "SIGKILL often comes from the kernel when RAM runs out (see `dmesg`), SIGTERM from a scheduler or a user, and "
        "SIGHUP from a closed terminal. SIGSEGV and SIGABRT are crashes in compiled code: PYTHONFAULTHANDLER=1 shows "
        "where.",
        transient=True,
    ),
    Cause("exception", "a Python error", "Fix the error that is quoted; its traceback is in the log."),
    Cause(
        "unknown",
        "the cause is not shown",
        "Look for the first error in the output of every worker, on every node. Under `monai-ddp run`, each "
        "worker's failure is recorded.",
        transient=True,
    ),
)

CAUSES: Mapping[str, Cause] = MappingProxyType({cause.name: cause for cause in _CAUSES})


def classify(text: str, related: str = "") -> Cause | None:
    """The cause that an error's type and message, or a whole traceback, shows. None for any other error.

    Its summary and remedy fit this very error, so they may differ from those in `CAUSES`. `related` holds the messages
    of the errors around it.
    """
    errors = sorted(_raised(text), key=lambda error: not error.specific)
    for error in errors:
        error.related += related
    return next(
        filter(None, map(cause_of, [error for error in errors if error.cause not in NOT_CAUSES] or errors)), None
    )


def is_peer_error(text: str) -> bool:
    """Whether the error is a secondary failure: it only shows that another worker died."""
    return any(error.cause == SECONDARY for error in _raised(text)) and classify(text) is None


def cause_of(error: Error) -> Cause | None:
    pattern = in_context(error.pattern, error.text)
    if pattern is None or (pattern.cause not in CAUSES and pattern.remedy is None):
        return None
    advice = pattern.advice(error.text)
    cause = CAUSES.get(advice.cause or pattern.alone or pattern.cause, CAUSES["exception"])
    return replace(
        cause, summary=pattern.summary or cause.summary, remedy=advice.remedy or cause.remedy, case=advice.case
    )


def errors_in(text: str) -> list[Error]:
    reader, lines = ErrorReader(), list(lines_of(text))
    for line in lines:
        reader.read(line)
    if not reader.errors and len(lines) == 1 and not lines[0].level and "Warning" not in text:
        message = text[:MAX_MESSAGE].strip()  # a message alone
        return [Error(message, lines[0].position, None, Weight.MENTIONED, match_pattern(message), 0)]
    return reader.errors


def _raised(text: str) -> list[Error]:
    return [error for error in errors_in(text) if error.weight > Weight.HANDLED]
