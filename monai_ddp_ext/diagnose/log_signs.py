"""The words by which an error message shows its cause."""

import re

_SIGNS = {
    "graph_changed": r"training graph has changed",
    "ready_twice": r"mark a variable ready only once|marked as ready twice",
    "unused_parameters": r"Expected to have finished reduction",
    "duplicate_gpu": r"Duplicate GPU detected",
    "wrong_device": r"must be on devices\[0\]|tensors to be on the same device|invalid device ordinal",
    "gpu_out_of_memory": r"CUDA out of memory|CUDA error: out of memory",
    "shared_memory": r"insufficient shared memory|out of shared memory|unable to write to file </torch_",
    "port_in_use": r"address already in use|EADDRINUSE",
    "backend_unavailable": r"doesn't have NCCL built in|only supported with GPUs",
    "mlflow_store_damaged": r"is malformed",
    "database_locked": r"database is locked",
    "disk_full": r"No space left on device|disk quota exceeded|disk is full",
    "missing_main_guard": r"finished its bootstrapping phase",
    "host_out_of_memory": r"\bMemoryError|can't allocate memory|cannot allocate memory",
    "gpu_fault": r"CUDA error",
    "hang": r"collective operation timeout|Timed out waiting",
}
_ECHO = r"Connection (closed|reset) by peer|remote process exited"


def cause_in(text: str) -> str | None:
    return next((name for name, sign in _SIGNS.items() if re.search(sign, text, re.IGNORECASE)), None)


def is_echo(text: str) -> bool:
    return re.search(_ECHO, text) is not None
