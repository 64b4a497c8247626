"""torch 2.4 and later."""

import json
import socket
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

from monai_ddp_ext.compat.private import PrivateNames

_DDP = "torch.nn.parallel:DistributedDataParallel"
_WITHOUT_TIMEOUT = timedelta(hours=12)

AUTO_DDP = PrivateNames(
    "torch",
    "AutoDDP",
    "torch._C:DisableTorchFunctionSubclass",
    "torch._C:_current_autograd_node",
    "torch._C:_current_graph_task_id",
    "torch:_disable_dynamo",
    "torch:_foreach_copy_",
    "torch:Tensor._is_view",
    "torch:Tensor._nnz",
    "torch:Tensor._post_accumulate_grad_hooks",
    "torch:Tensor._version",
    "torch.autograd:Variable._execution_engine.queue_callback",
    "torch.autograd:_is_checkpoint_valid",
    "torch.distributed:_broadcast_coalesced",
    "torch.distributed.distributed_c10d:_get_process_group_store",
    "torch.distributed.utils:_to_kwargs",
    "torch.nn.parallel.distributed:_find_tensors",
    "torch.utils._pytree:tree_leaves",
    f"{_DDP}._ddp_init_helper",
    f"{_DDP}._passing_sync_batchnorm_handle",
    f"{_DDP}._pre_forward",
    f"{_DDP}._post_forward",
)
MODULE_TABLES = PrivateNames("torch", "AutoDDP", "_parameters", "_buffers", "_modules")
PINNED_MODE = PrivateNames(
    "torch",
    'A DDP mode other than "auto"',
    "torch.distributed:Reducer._remove_autograd_hooks",
    "torch.distributed:Reducer._rebuild_buckets",
)
INSPECT = PrivateNames(
    "torch", "`monai-ddp inspect`", "torch.nn.modules.batchnorm:_BatchNorm", "torch.nn.modules.conv:_ConvNd"
)
REROUTING = PrivateNames("torch", "Training this bundle on several workers", "torch.nn:Module._compiled_call_impl")
COLLECTIVE_HOOK = PrivateNames(
    "torch",
    "Sending gradients while backward runs",
    "torch._C:DispatchKey.BackendSelect",
    "torch._C:_dispatch_get_all_op_names",
    "torch._C:_dispatch_keyset_full_after",
)
_LOADER = "torch.utils.data.dataloader:_BaseDataLoaderIter"
LOADER_INDICES = PrivateNames("torch", "Naming the cases of a batch", f"{_LOADER}._next_index", f"{_LOADER}._reset")
LOADER_WORKER = PrivateNames("torch", "Loading without shared memory", "torch.utils.data._utils.worker:_worker_info")
LATE_BINDING = PrivateNames("torch", "Putting a script that chooses no GPU on its own", "torch.cuda:_lazy_call")
COLLECTIVE_COUNTS = PrivateNames(
    "torch",
    "Counting collective calls as progress",
    "torch.distributed.distributed_c10d:_world.pg_names",
    "torch.distributed:ProcessGroup._get_sequence_number_for_group",
)
GROUP_TIMEOUT = PrivateNames(
    "torch",
    "Giving AutoDDP the timeout of its process group",
    "torch.distributed:ProcessGroup._get_backend",
    "torch.distributed:ProcessGroupGloo.options",
)
NUMA_BINDING = PrivateNames(
    "torch", "--numa-binding", "torch.distributed.elastic.multiprocessing.subprocess_handler:SubprocessHandler._popen"
)


def serve_store(listener: socket.socket) -> Any:
    """A `TCPStore` server that takes over a listening socket."""
    from torch.distributed import TCPStore

    port = listener.getsockname()[1]
    serve = partial(TCPStore, "127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach())
    try:
        return serve()
    except NotImplementedError:  # Older torch's libuv server takes no socket.
        return serve(use_libuv=False)


def group_timeout(group: Any, device: Any) -> timedelta:
    """The timeout that `group` was made with."""
    if not GROUP_TIMEOUT.available():
        return _WITHOUT_TIMEOUT
    backend = group._get_backend(device)
    backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
    return getattr(getattr(backend, "options", None), "_timeout", _WITHOUT_TIMEOUT)


def collectives_launched(group: Any) -> int:
    """How many this rank has launched on `group`. 0 where torch does not say."""
    return group._get_sequence_number_for_group() if COLLECTIVE_COUNTS.available() else 0


def has_unfinished_collective() -> bool | None:
    """Whether NCCL has yet to complete a collective that this rank enqueued. None where torch does not say.

    torch reports this from 2.5, if its flight recorder is on. Imports nothing, as it runs in a background thread.
    """
    try:
        dump = sys.modules["torch"]._C._distributed_c10d._dump_nccl_trace_json
        groups = json.loads(dump(includeCollectives=False))["pg_status"].values()
        behind = [int(each["last_completed_collective"]) < int(each["last_enqueued_collective"]) for each in groups]
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError):
        return None
    return any(behind) if behind else None


def in_compiled_autograd() -> bool:
    """Whether this backward pass is compiled. 2.4 says only whether that is switched on."""
    state = sys.modules.get("torch._dynamo.compiled_autograd")  # Not imported, so not in use.
    return getattr(state, "in_compiled_autograd_region", getattr(state, "compiled_autograd_enabled", False))


def start_numa_bound(start: Callable[[Sequence[str]], None], argv: Sequence[str], gpu: int, options: Any) -> None:
    """Call `start` bound to the cores nearest a GPU. 2.9 binds the calling thread, and later ones add numactl."""
    if options is None:
        return start(argv)
    NUMA_BINDING.require()
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    class Handler(SubprocessHandler):
        def _popen(self, args: Sequence[str], env: dict[str, str]) -> Any:
            start(args)

    Handler(argv[0], tuple(argv[1:]), {}, None, None, gpu, options)
