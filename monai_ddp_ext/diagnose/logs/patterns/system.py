"""Errors of DDP, the process group, the GPU, the machine and MLflow, in old and new versions."""

import re

from monai_ddp_ext.diagnose.logs.patterns import labels
from monai_ddp_ext.diagnose.logs.patterns.pattern import (
    INTERRUPTED,
    LAUNCHER,
    SECONDARY,
    Advice,
    ErrorPattern,
    ErrorText,
)

KERNEL_ASSERTION = r"thread: \[[\d,]+\] Assertion|Assertion .{3,200} failed\b.{0,20}\.cu\b"
UNSUPPORTED_GPU_WARNING = (
    r"sm_\d+\w? is not compatible with the current PyTorch|PyTorch no longer supports this GPU"
    r"|Found GPU\d+ .{0,100}which is of (cuda|compute) capability"
)

FIRST_COLLECTIVE = ErrorPattern(
    "hang",
    r"WorkNCCL\(SeqNum=[01],.{0,200}(ran for|Timeout)|last enqueued (NCCL )?work: 1, last completed (NCCL )?work: -1"
    r"|DDP expects same model across all ranks",  # with a count that the aborted collective never filled in
    summary="the very first collective timed out",
    remedy="The GPUs never exchanged any data, which points at peer-to-peer traffic that ACS or the IOMMU blocks. Set "
    "NCCL_P2P_DISABLE=1; `monai-ddp doctor` names the pair at fault. Across nodes, set NCCL_SOCKET_IFNAME. If one "
    "worker was still loading its data, raise the timeout.",
)


def _another_build(error: ErrorText) -> Advice:
    named = re.search(r"\b(sm_\d+)\w?\W+is not", error.whole)
    return Advice(
        f"Install a build of torch that has {named[1] if named else 'kernels for this GPU'}, from "
        "https://pytorch.org/get-started: `torch.cuda.get_arch_list()` shows what a build has. The newest GPUs (RTX "
        "50, B200) need torch 2.7 or later for CUDA 12.8 or later; old ones need a build for an older CUDA. Rebuild "
        "compiled extensions too."
    )


# The first match counts: "No space left on device" is a full disk only if it is not about /dev/shm.
PATTERNS = (
    ErrorPattern(LAUNCHER, r"^[\w.]*(ChildFailedError|Process(Raised|Exited)Exception|CalledProcessError)\b"),
    ErrorPattern(LAUNCHER, r"^Exception:?$|^Exception: process \d+ terminated with"),  # mp.spawn before torch 1.8
    ErrorPattern(INTERRUPTED, r"^KeyboardInterrupt\b"),
    ErrorPattern(LAUNCHER, r"^[\w.]*(SignalException|TrainingFailed)\b"),
    # AutoDDP's own errors.
    ErrorPattern(
        "ready_twice", r"pinned DDP mode \W(default|find_unused).{0,1500}(several gradients|re-entrant checkpointing)"
    ),
    ErrorPattern("unused_parameters", r"pinned DDP mode \Wdefault.{0,1500}got no gradient"),
    ErrorPattern("graph_changed", r"pinned DDP mode \Wstatic_graph.{0,1500}(changed in use|after being frozen)"),
    ErrorPattern("empty_batch", r"The training loader is empty"),
    ErrorPattern("wrong_mode", r"pinned DDP mode \S+ cannot train"),
    ErrorPattern("wrong_device", r"The network is on (the wrong device|several devices)"),
    ErrorPattern("weights_diverged", r"weights have drifted apart"),
    ErrorPattern("duplicate_gpu", r"Workers cannot share a GPU"),
    ErrorPattern("mlflow_store_damaged", r"The MLflow store .{0,500} is damaged"),
    # Everyone else's.
    ErrorPattern(
        "graph_changed", r"training graph has changed|not compatible with static_graph|static_graph set to True"
    ),
    ErrorPattern("graph_changed", r"expect_autograd_hooks_\W* INTERNAL ASSERT"),
    ErrorPattern("ready_twice", r"mark a variable ready only once|marked as ready twice"),
    ErrorPattern(
        "unused_parameters",
        r"Since \W?find_unused_parameters=True\W? is enabled|already enabled unused parameter detection",
        remedy="find_unused_parameters=True cannot help here: forward() returns an output that the loss does not use. "
        "Wrap the network in monai_ddp_ext.AutoDDP, which handles that, or stop returning that output.",
    ),
    ErrorPattern(
        "unused_parameters",
        r"Expected to have finished reduction|parameters that were not used in producing"
        r"|Parameter(s| indices) which did not receive grad",
    ),
    ErrorPattern("missing_main_guard", r"start a new process before the|finished its bootstrapping phase"),
    ErrorPattern("duplicate_gpu", r"Duplicate GPU detected|Multiple Ranks are using the same GPU"),
    ErrorPattern(
        "wrong_device",
        r"tensors must be on devices\[0\]|tensors to be on the same device|invalid device (ordinal|id)"
        r"|must have its parameters and buffers on device|found at least two devices"
        r"|Input type \(torch\.(cuda\.\w+\) and weight type \(torch\.(?!cuda)"
        r"|(?!cuda)\w+\) and weight type \(torch\.cuda)"
        r"|to have the same device as|Tensors? must be CUDA and dense|No backend type associated with device type"
        r"|deserialize object on CUDA device \d+ but|device_ids and output_device arguments only work"
        r"|input module parameters locate in|indices should be either on cpu or on the same device"
        r"|is not on the expected device|expected (all tensors on )?device \w+(:\d+)? but got (device )?(cuda|cpu)"
        r"|Tensor found on device \S+ but backend constrained to|device >= 0 && device < num_gpus",
    ),
    ErrorPattern("open_files", r"received \d+ items of ancdata|Too many (open files|fds)|\[Errno 24\]"),
    ErrorPattern(
        "shared_memory",
        r"(insufficient|out of) shared memory|unable to (write to|resize|mmap \d+ bytes from) file </torch_"
        r"|unable to allocate shared memory|killed by signal: Bus error|Unexpected bus error"
        r"|while creating shared memory segment|failed to extend /dev/shm|NCCL WARN Call to posix_fallocate failed"
        r"|No space left on device.{0,20}/dev/shm",
    ),
    ErrorPattern(
        "shared_memory", r"No space left on device", where=r"multiprocessing[/\\](synchronize|heap|shared_memory)\.py"
    ),
    ErrorPattern(
        "host_out_of_memory",
        r"(?<!OutOf)MemoryError\b|DefaultCPUAllocator: (can.t allocate|not enough) memory|Cannot allocate memory"
        r"|Unable to allocate [\d.]+ \wiB for an array|std::bad_alloc|paging file is too small"
        r"|Failed to allocate memory for image|Detected \d+ oom.kill event|out of memory: Kill(ed)? process"
        r"|task \d+: Out Of Memory|\bOOMKilled(?!\W+false)|Exceeded (job|step) memory limit|TERM_MEMLIMIT",
    ),
    ErrorPattern(
        "gpu_out_of_memory",
        r"(CUDA|HIP|XPU|MPS backend) out of memory|OutOfMemoryError|\b(CUDA|HIP)\b.{0,40}\bout of memory"
        r"|(CUBLAS|CUDNN|CUSOLVER)_STATUS_\w*ALLOC(ATION)?_FAILED|cudaErrorMemoryAllocation|Failed to CUDA calloc"
        r"|CUDA_ERROR_OUT_OF_MEMORY",
    ),
    ErrorPattern(
        "port_in_use",
        r"address already in use|EADDRINUSE|server socket has failed to (listen|bind)"
        r"|Only one usage of each socket address",
    ),
    ErrorPattern(
        "unsupported_gpu",
        rf"no kernel image is available|NoKernelImageForDevice|CUDA_ERROR_NO_BINARY_FOR_GPU|STATUS_ARCH_MISMATCH"
        rf"|CUDA error: invalid device function|invalid value for --gpu-architecture"
        rf"|sm_\d+a?\W+is not defined for option|too old to be supported by the triton|{UNSUPPORTED_GPU_WARNING}",
        remedy=_another_build,
    ),
    ErrorPattern(
        "backend_unavailable",
        r"use_libuv was requested",
        remedy="This build of torch has no libuv, as is usual on Windows. Set USE_LIBUV=0, and use the gloo back end.",
    ),
    ErrorPattern(
        "backend_unavailable",
        r"doesn.t have \w+ built.in|ProcessGroupNCCL is only supported with GPUs|not compiled with CUDA enabled"
        r"|Found no NVIDIA driver|No (CUDA|HIP) GPUs are available|NVIDIA driver on your system is too old"
        r"|driver version is insufficient|no CUDA-capable device is detected"
        r"|has no attribute \W_cuda_setDevice|torch\.cuda\.is_available\(\) is False|Invalid backend: "
        r"|libnccl\S*: cannot open shared object|undefined symbol: nccl|Unexpected error from cudaGetDeviceCount"
        r"|makeDeviceFor\w+\(\): unsupported gloo device|CUDA driver initialization failed",
    ),
    ErrorPattern(
        "mlflow_file_store_refused",
        r"no longer supports the filesystem|filesystem (tracking|model registry) backend .{0,40}maintenance mode"
        r"|MLFLOW_ALLOW_FILE_STORE=true\W? to opt out",
    ),
    ErrorPattern("database_locked", r"database (table )?is locked"),
    ErrorPattern("disk_full", r"No space left on device|Disk quota exceeded|disk is full|not enough space on the disk"),
    ErrorPattern(
        "disk_full",
        r"PytorchStreamWriter failed writing file|inline_container\.cc:\d+\] \. unexpected pos",
        remedy="torch.save could not write its file, which nearly always means a full disk or quota. Free space "
        "there, and do not load that checkpoint: it is cut short.",
    ),
    ErrorPattern(
        "mlflow_store_damaged",
        r"\b(Metric|Param|Tag) \W.{0,250}\W is malformed|persisted metric data contained"
        r"|Yaml file .{0,500}meta\.yaml\W? does not exist|metadata is in invalid state"
        r"|yaml\.\w+\.\w+Error.{0,500}mlruns.{0,200}meta\.yaml",
    ),
    ErrorPattern(
        "mlflow_store_damaged",
        r"^((Value|Type|Key|Index|Attribute|UnicodeDecode)Error|yaml\.\w+|json\.decoder)\b"
        r"|Missing some required arguments|is empty\b",
        where=r"mlflow[/\\]store[/\\]tracking[/\\]file_store\.py"
        r".{0,20} in (\w+\.)?_(read|get_\w+_from_|get_experiment\b)",
    ),
    ErrorPattern(
        "empty_batch",
        r"Must provide batch data for current iteration|but got num_samples=0|no enough data to be split"
        r"|Input data has zero size|must have at least one example before|data to aggregate must be PyTorch Tensor"
        r"|Data iterator can not provide data anymore|Argument epoch_length is invalid",
    ),
    ErrorPattern(
        "empty_batch",
        r"^ZeroDivisionError",
        where=r"[/%]=? *(float\()?len\([\w.]*(files|loader|dataset|datalist|_ds)\).*\Z",
    ),
    ErrorPattern("empty_batch", r"^IndexError: list index", where=r"in \w*collate\w*\s+(elem|\w+) = batch\[0\]\s*\Z"),
    ErrorPattern(
        "non_finite_loss",
        r"returned nan values in its|gradients from .parameters. is non-finite"
        r"|\b(loss|gradients?)( value)? (is|was|are|became|becomes|contains?|has|went|diverged to|[=:]) ?"
        r"(-?nan|inf(inite|inity)?|non.?finite|not finite)\b|\b(nan|inf|non.?finite|infinite) (training )?loss\b"
        r"|\bnan( or inf)?( values?)? (detected |found |encountered )?in (the )?(loss|gradient)|\bloss ?[=:] ?nan\b",
    ),
    ErrorPattern(
        "label_out_of_range",
        r"idx_dim >= 0 &(amp;)?&(amp;)? idx_dim|ScatterGatherKernel\.cu.{0,150}Assertion|\b(t|cur_target) >= 0 &"
        r"|indexValue >= 0 &|target_val >= zero",
        remedy=labels.advice,
    ),
    ErrorPattern(
        "exception",
        KERNEL_ASSERTION,
        remedy="A CUDA kernel refused its input, such as an index out of range or a NaN; the GPU is sound. Run with "
        "CUDA_LAUNCH_BLOCKING=1, or on the CPU, to find the line.",
    ),
    ErrorPattern(
        "label_out_of_range",
        r"device-side assert|cudaErrorAssert|CUDA error: (an illegal memory|unspecified launch)",
        where=labels.IN_ONE_HOT,
        remedy=labels.advice,
    ),
    ErrorPattern(
        "label_out_of_range",
        r"device-side assert(ion)? triggered|cudaErrorAssert",
        remedy="A CUDA kernel refused its input; the GPU is sound. Most often a label has a value that is not below "
        "the network's number of output channels: `monai-ddp cases check` lists the values. If they are right, run "
        "with CUDA_LAUNCH_BLOCKING=1 to find the line.",
        is_delayed=True,
    ),
    ErrorPattern(
        "interconnect",
        r"peer access is not supported|peer mapping resources exhausted|uncorrectable NVLink error"
        r"|NET/IB ?: Got (async event|completion)",
    ),
    ErrorPattern(
        "gpu_fault",
        r"(CUDNN|CUBLAS)_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR|MAPPING_ERROR)",
        summary="cuDNN or cuBLAS failed",
        remedy="The GPU is most likely sound. First rule out full GPU memory, with a smaller batch or patch, and a "
        "label value beyond the network's output channels, with `monai-ddp cases check`. Then check with `monai-ddp "
        "doctor` that torch fits the driver. Only then look for Xid lines in `dmesg`.",
        is_delayed=True,
    ),
    ErrorPattern(
        "gpu_fault",
        r"(CUDA|HIP)( runtime)? (error|failure)\b.{0,30}(illegal (memory access|instruction)|misaligned address)",
        summary="a CUDA kernel crashed",
        remedy="This comes more often from software than from the GPU. Check the label values, try a smaller batch "
        "or patch, and run with CUDA_LAUNCH_BLOCKING=1 to find the line. If only one GPU ever fails, look for Xid "
        "lines in `dmesg`, and leave it out.",
        is_delayed=True,
    ),
    ErrorPattern(
        "gpu_fault",
        r"(CUDA|HIP)( runtime)? (error|failure)\b.{0,30}(unspecified launch failure|unknown error|launch timed out"
        r"|busy or unavailable)|CUDA unknown error",
        is_delayed=True,
    ),
    ErrorPattern("gpu_fault", r"uncorrectable ECC error|fallen off the bus|GPU is lost|NVRM: Xid"),
    ErrorPattern(
        "collective_mismatch",
        r"Detected mismatch between collectives|op\.preamble\.length <= op\.nbytes|distributed collective mismatch",
    ),
    ErrorPattern(
        "collective_mismatch",
        r"DDP expects same model across all ranks.{0,100}inconsistent [1-9]\d{0,4} params"
        r"|appears not to match (sizes|strides) of the same param in process 0",
        remedy="The workers built different networks. Give every rank the same layers, and freeze the same ones.",
    ),
    FIRST_COLLECTIVE,
    ErrorPattern(
        "hang",
        r"collective operation timeout|Timed out waiting \d+ ?ms for|failed to pass monitoredBarrier"
        r"|watchdog got stuck|Heartbeat monitor timed out|store based barrier|DataLoader timed out after"
        r"|store->get\(.{0,200}\) got error: (Socket Timeout|wait timeout)|ran for \d+ milliseconds before timing out",
    ),
    ErrorPattern(
        SECONDARY,
        r"Connection (closed|reset) by (remote )?peer \["
        r"|(gloo|pair\.cc|nccl|c10d|store).{0,400}(by (remote )?peer|Broken pipe)"
        r"|^[\w.]*(Runtime|Dist\w*)Error\b.{0,200}(Connection (closed|reset) by|Broken pipe|Socket closed)"
        r"|^Connection (closed|reset) by peer|remote process exit|ncclRemoteError|NCCL communicator was aborted"
        r"|failed to recv, got 0 bytes|Connection was likely closed|Rendezvous(Connection|Closed)Error"
        r"|killed by signal: Terminated|Application timeout caused pair closure"
        r"|pair\.cc:\d+\] (Read error|writev|Socket (unexpectedly )?closed)",
    ),
    ErrorPattern(
        SECONDARY,
        r"^(BrokenPipe|ConnectionReset|ConnectionRefused|EOF|FileNotFound)Error",
        where=r"multiprocessing[/\\](connection|reduction|resource_sharer|managers)\.py|distributed_c10d\.py",
    ),
    ErrorPattern(SECONDARY, r"^(BrokenPipe|ConnectionReset)Error", where=r"\A\Z"),
    ErrorPattern(SECONDARY, r"^EOFError|pickle data was truncated", where=r"pickle\.load\(from_parent\)\s*\Z"),
    ErrorPattern(
        "interconnect",
        r"ncclSystemError|ncclInternalError|NCCL error.{0,200}(unhandled system|internal) error"
        r"|client socket has (timed out|failed to connect)|connectFullMesh failed|RendezvousTimeoutError"
        r"|Timed out after \d+ seconds waiting for clients|connect\(\) timed out|DistNetworkError|Socket Timeout"
        r"|(socketStartConnect|socketPollConnect|Bootstrap ?:|gloo.{0,80} connect)\b|no socket interface found"
        r"|gloo.{0,200}(Unable to find (address|interface)|ifa != nullptr)",
    ),
    ErrorPattern("gpu_fault", r"ncclUnhandledCudaError|NCCL error.{0,200}unhandled cuda error", is_delayed=True),
    ErrorPattern(
        "killed", r"DataLoader worker \(pid \d+\) is killed by signal|Unexpected segmentation fault encountered"
    ),
    ErrorPattern(
        "exception",
        r"ncclInvalidUsage|NCCL error.{0,200}invalid usage",
        remedy="Run with NCCL_DEBUG=WARN to see why NCCL refuses. Most often, two workers use the same GPU.",
    ),
    ErrorPattern(
        "exception",
        r"Unable to find a valid cuDNN algorithm|(CUDNN|CUBLAS)_STATUS_NOT_(INITIALIZED|SUPPORTED)"
        r"|unable to find an engine",
        remedy="cuDNN and cuBLAS often fail this way when the GPU is full: try a smaller batch or patch. If that does "
        "not help, check with `monai-ddp doctor` that torch fits the driver.",
        is_delayed=True,
    ),
    ErrorPattern(
        "exception",
        r"Cannot re-initialize CUDA in forked subprocess",
        remedy="Keep the transforms on the CPU, or load with ThreadDataLoader and num_workers=0.",
    ),
)
