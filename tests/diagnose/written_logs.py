"""Logs that need a GPU, a cluster or an older torch, written from those programs' own messages."""

import re
from pathlib import Path

from monai_ddp_ext.diagnose.job.records import WorkerRecord
from monai_ddp_ext.diagnose.job.root_cause import Verdict
from monai_ddp_ext.diagnose.report import Attempt, Report

OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 54.00 MiB. GPU 0 has a total capacity of 23.64 GiB "
    "of which 12.50 MiB is free. If reserved but unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF"
)
UNUSED = (
    "RuntimeError: Expected to have finished reduction in the prior iteration before starting a new one. This error "
    "indicates that your module has parameters that were not used in producing loss. "
)
STILL_UNUSED = UNUSED + (
    "Since `find_unused_parameters=True` is enabled, this likely  means that not all `forward` outputs participate in "
    "computing loss."
)
PEER = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:598] Connection closed by peer [127.0.0.1]:4021"
DEVICES = "All tensors must be on devices[0]"
TIMEOUT = (
    "[Rank {}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=41, OpType=ALLREDUCE, "
    "Timeout(ms)=1800000) ran for 1800412 milliseconds before timing out."
)
NCCL = (
    "torch.distributed.DistBackendError: NCCL error in: ../torch/csrc/distributed/c10d/NCCLUtils.hpp:275, {}, NCCL "
    "version 2.20.5\n{}\nLast error:\n{}"
)
DIRECT = "\nThe above exception was the direct cause of the following exception:\n\n"
DURING = "\nDuring handling of the above exception, another exception occurred:\n\n"
LABEL = "[2025-03-02 10:00:00,001] [77] [MainThread] [INFO] ({}) - {}\n"
REQUEST = LABEL.format("monailabel.utils.async_tasks.task:41", "Train request: {'model': 'segmentation'}")
FINISHED = LABEL.format("ignite.engine.engine.SupervisedTrainer:988", "Engine run complete. Time taken: 00:10:00")


def traceback(error, rank=None, top="<module>", source="model = model.to(device)", file="/project/net.py"):
    lines = [
        "Traceback (most recent call last):",
        f'  File "/project/train.py", line 90, in {top}',
        "    main()",
        f'  File "{file}", line 41, in main',
        f"    {source}",
        *error.splitlines(),
    ]
    return "".join(f"{'' if rank is None else f'[rank{rank}]: '}{line}\n" for line in lines)


def caught(error):
    return traceback(error, top="validate")


def steps(count=20, loss="0.5"):
    line = LABEL.format("ignite.engine.engine.SupervisedTrainer:259", "Epoch: 1/9, Iter: {}/99 -- train_loss: {}")
    return "".join(line.format(step, loss) for step in range(count))


def spawn(rank, error):
    parent = "torch.multiprocessing.spawn.ProcessRaisedException: \n\n"
    return traceback(f"{parent}-- Process {rank} terminated with the following error:") + traceback(error, top="_wrap")


def torchrun(rank, code=1, ended=(), node=0):
    """The closing words of torch 1.13's launcher."""
    api = "torch.distributed.elastic.multiprocessing.api"
    return (
        "".join(f"WARNING:{api}:Sending process {500 + other} closing signal SIGTERM\n" for other in ended)
        + f"ERROR:{api}:failed (exitcode: {code}) local_rank: {rank} (pid: {500 + rank}) of binary: /env/bin/python\n"
        + traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
        + "======\ntrain.py FAILED\n------\nFailures:\n  <NO_OTHER_FAILURES>\n------\n"
        + "Root Cause (first observed failure):\n[0]:\n  time      : 2025-03-02_10:00:00\n  host      : node1\n"
        + f"  rank      : {rank + 8 * node} (local_rank: {rank})\n  exitcode  : {code} (pid: {500 + rank})\n"
        + "  error_file: <N/A>\n  traceback : To enable traceback see: https://pytorch.org/docs\n======\n"
    )


def returned(code):
    return LABEL.format("monailabel.utils.async_tasks.utils:83", f"Return code: {code}")


def relayed(log):
    return "".join(LABEL.format("monailabel.tasks.train.bundle:363", line.strip()) for line in log.splitlines())


def interleaved(*logs):
    return "".join(line for lines in zip(*(log.splitlines(True) for log in logs), strict=True) for line in lines)


def nccl(kind, reason):
    return traceback(NCCL.format("unhandled error", kind, reason), rank=1)


WATCHDOG = "".join(f"[E ProcessGroupNCCL.cpp:828] {TIMEOUT.format(rank)}\n" for rank in (0, 2)) + (
    f"terminate called after throwing an instance of 'std::runtime_error'\n  what():  {TIMEOUT.format(0)}\n"
)
NO_BATCH = traceback("ValueError: Must provide batch data for current iteration.")


def closing_lines(cause):
    verdict = Verdict.of(cause, 1, "Case /data/liver_17.nii.gz: it is not as the others are.")
    return Report((Attempt(0, 1, verdict, (), WorkerRecord(1)),), Path("/runs/report.json")).message() + "\n"


ASSERTED = "RuntimeError: CUDA error: device-side assert triggered"
CUDNN = "RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"
KERNEL = (
    "/pytorch/aten/src/ATen/native/cuda/{}.cu:365: operator(): block: [7,0,0], thread: [3,0,0] Assertion `{}` failed.\n"
)
SCATTER = KERNEL.format("ScatterGatherKernel", 'idx_dim >= 0 && idx_dim < index_size && "index out of bounds"') * 3
OLD_GPU = (
    "/env/torch/cuda/__init__.py:235: UserWarning: \nNVIDIA GeForce RTX 5090 with CUDA capability sm_120 is not "
    "compatible with the current PyTorch installation.\nThe current PyTorch install supports CUDA capabilities sm_50.\n"
)
PIN_MEMORY = "RuntimeError: Pin memory thread exited unexpectedly"
DEAD_WORKER = "RuntimeError: One or more background workers are no longer alive. Exiting."
NO_READER = "RuntimeError: LoadImage cannot find a suitable reader for file: {}.\n   The current registered: [{}]."
GAVE_UP = "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 1800000ms for recv operation"


def in_thread(error):
    return "Exception in thread Thread-4:\n" + traceback(error, top="_bootstrap_inner")


def under(error, rank, *frames):
    """A traceback through these files and functions."""
    calls = "".join(f'  File "/env/{file}", line 9, in {function}\n    call()\n' for file, function in frames)
    return traceback(calls + error, rank)


def labelled(log, task=0):
    return "".join(f"{task}: {line}" for line in log.splitlines(True))


FIRED = ("ignite/engine/engine.py", "_fire_event")
IN_METRIC = (FIRED, ("monai/handlers/ignite_metric.py", "compute"))

# name: log, cause, rank
LOGS = {
    "scatter assertion": (SCATTER + traceback(ASSERTED, 1) + torchrun(1), "label_out_of_range", 1),
    "only the assertion": (SCATTER, "label_out_of_range", None),
    "only the late report": (ASSERTED, "label_out_of_range", None),
    "assertion that cuDNN reports": (traceback(CUDNN, 1) + SCATTER, "label_out_of_range", 1),
    "assertion of the NLL loss": (KERNEL.format("Loss", "t >= 0 && t < n_classes"), "label_out_of_range", None),
    "assertion about something else": (
        KERNEL.format("Loss", "input_val >= zero && input_val <= one") + traceback(ASSERTED, 0),
        "exception",
        0,
    ),
    "cut off in one_hot": (
        under("", 1, ("monai/networks/utils.py", "one_hot")).replace("call()", "o.scatter_(dim=dim, index=labels)"),
        "label_out_of_range",
        1,
    ),
    "cut off in a reader": (under("", 1, ("monai/data/image_reader.py", "read")), "bad_case", 1),
    "cuDNN alone": (traceback(CUDNN, 2), "gpu_fault", 2),
    "no kernel image": (
        traceback("RuntimeError: CUDA error: no kernel image is available for execution on the device", 0),
        "unsupported_gpu",
        0,
    ),
    "only the warning about the GPU": (OLD_GPU, "unsupported_gpu", None),
    "that warning, then cuDNN": (OLD_GPU + traceback(CUDNN), "unsupported_gpu", None),
    "that warning, then a bug": (OLD_GPU + traceback("KeyError: 1"), "exception", None),
    "that warning, then training": (OLD_GPU + steps(), "unknown", None),
    "that warning, long before cuDNN": (OLD_GPU + steps() + traceback(CUDNN), "gpu_fault", None),
    "first collective": (WATCHDOG.replace("SeqNum=41", "SeqNum=1") + torchrun(0, -6), "hang", None),
    "ancdata behind the pin-memory thread": (
        in_thread("RuntimeError: received 0 items of ancdata") + traceback(PIN_MEMORY, 1),
        "open_files",
        None,
    ),
    "pin-memory thread, and peers time out": (traceback(PIN_MEMORY, 1) + WATCHDOG, "open_files", 1),
    "pin-memory thread that died of another error": (in_thread(OOM) + traceback(PIN_MEMORY), "gpu_out_of_memory", None),
    "only a dead worker": (traceback(DEAD_WORKER), "unknown", None),
    "a dead worker's own error": (caught("MemoryError") + traceback(DEAD_WORKER), "host_out_of_memory", None),
    "a dead worker's own bug, printed later": (traceback(DEAD_WORKER) + caught("KeyError: 1"), "exception", None),
    "mismatch that torch detects": (
        traceback("RuntimeError: Detected mismatch between collectives on ranks. Rank 1 is running collective", 1),
        "collective_mismatch",
        1,
    ),
    "validation on one rank": (
        traceback(GAVE_UP, 1) + under(GAVE_UP, 0, FIRED, ("monai/handlers/validation_handler.py", "__call__")),
        "collective_mismatch",
        0,
    ),
    "all wait in one metric": (under(GAVE_UP, 0, *IN_METRIC) + under(GAVE_UP, 1, *IN_METRIC), "hang", None),
    "a timeout that StatsHandler raises again": (
        under(GAVE_UP, 0, FIRED, ("monai/handlers/stats_handler.py", "exception_raised"), ("net.py", "step")),
        "hang",
        None,
    ),
    "a crash while another waits in a metric": (
        under(GAVE_UP, 0, *IN_METRIC) + traceback(OOM, 1),
        "gpu_out_of_memory",
        1,
    ),
    "srun's label beside the rank": (labelled(traceback("KeyError: 1", 3)), "exception", 3),
    "srun's label on torchrun": (labelled(traceback("KeyError: 1") + torchrun(3)), "exception", 3),
    "the rank in the message": (
        traceback(f"{UNUSED}\nmaking sure\nParameter indices which did not receive grad for rank 1: 4 5"),
        "unused_parameters",
        1,
    ),
    "a reader that is there": (traceback(NO_READER.format("a.nii.gz", "<NibabelReader>")), "bad_case", None),
    "a DICOM folder without a reader": (NO_READER.format("/data/ct_7", "<NumpyReader>"), "missing_package", None),
    "a file server fails in a reader": (
        under("OSError: [Errno 116] Stale file handle", 1, ("monai/data/image_reader.py", "read")),
        "exception",
        1,
    ),
    "an optional import, then the crash": (
        caught("ModuleNotFoundError: No module named 'triton'") + caught("KeyError: 1"),
        "exception",
        None,
    ),
    "an import that was expected to fail": (
        caught("ModuleNotFoundError: No module named 'apex'") + DURING + traceback("KeyError: 1"),
        "exception",
        None,
    ),
    "weights that were left out on purpose": (
        "size mismatch for out.weight: copying a param with shape [2]\n" + steps() + FINISHED,
        None,
        None,
    ),
    "warnings in the words of errors": (
        "loss.py:5: UserWarning: Using a target size ([2]) that is different to the input size ([2, 1]).\n"
        "WARNING:root:No module named 'xformers'. Proceeding without it.\n"
        "net.py:9: FutureWarning: You are using `torch.load` with `weights_only=False`\n"
        "UserWarning: Plan failed with a cudnnException: CUDNN_STATUS_NOT_SUPPORTED\n"
        "INFO - LoadImage - NibabelReader: unable to load a.dcm.\n",
        "unknown",
        None,
    ),
    "an error that starts with a number": ("requests.HTTPError: 404 Client Error", "exception", None),
    "metrics named like errors": (
        steps() + FINISHED + "MeanAbsoluteError: 0.12\nval.MeanSquaredError: nan\n",
        None,
        None,
    ),
    "unused under spawn": (steps(2) + spawn(2, UNUSED), "unused_parameters", 2),
    "older spawn": (re.sub(r"\S+ProcessRaised", "", spawn(1, UNUSED)), "unused_parameters", 1),
    "older spawn's signal": (traceback("Exception: process 2 terminated with signal SIGKILL"), "killed", 2),
    "unused although looked for": (spawn(1, STILL_UNUSED), "unused_parameters", 1),
    "four ranks line by line": (interleaved(*[traceback(f"RuntimeError: {DEVICES}: 0")] * 4), "wrong_device", None),
    "four ranks word by word": (
        traceback(f"RuntimeErrorRuntimeError: RuntimeError\n: {DEVICES}: 1{DEVICES}: 2") + torchrun(1),
        "wrong_device",
        1,
    ),
    "type and message torn apart": (
        traceback(f"RuntimeError    main()\n: {DEVICES}: 3") + torchrun(3),
        "wrong_device",
        3,
    ),
    "another rank's source in the message's place": (
        traceback("RuntimeError:     return forward_call(*input)") + f"{DEVICES}: 0\n" + torchrun(2),
        "wrong_device",
        2,
    ),
    "malformed metric and seven SIGTERMs": (
        traceback("ValueError: Metric 'val_mean_dice' is malformed. No data found.") + torchrun(0, ended=range(1, 8)),
        "mlflow_store_damaged",
        0,
    ),
    "out of memory at model.to": (traceback(OOM) + torchrun(3, ended=(0, 1, 2)), "gpu_out_of_memory", 3),
    "global rank on the second node": (traceback(OOM) + torchrun(3, node=1), "gpu_out_of_memory", 11),
    "older out of memory": (traceback("RuntimeError: CUDA error: out of memory"), "gpu_out_of_memory", None),
    "secondary failure first, and blamed by torchrun": (
        traceback(PEER, 0) + traceback(OOM, 1) + torchrun(0),
        "gpu_out_of_memory",
        1,
    ),
    "secondary, no ranks": (traceback(PEER) + traceback(OOM) + torchrun(0), "gpu_out_of_memory", None),
    "secondary blamed by spawn": (caught(OOM) + spawn(0, PEER), "gpu_out_of_memory", None),
    "only a secondary failure": (traceback(PEER, 0) + torchrun(0), "unknown", None),
    "only the launcher": (torchrun(2), "unknown", 2),
    "bundle wrapper": (
        caught(OOM) + DIRECT + traceback('RuntimeError: Failed to evaluate ConfigExpression:\n"$@net.to(@device)"'),
        "gpu_out_of_memory",
        None,
    ),
    "expected error, then the real one": (caught("KeyError: 1") + DURING + traceback(OOM), "gpu_out_of_memory", None),
    "bundle that Label calls done": (
        REQUEST
        + relayed(traceback(OOM) + torchrun(1))
        + returned(1)
        + LABEL.format("monailabel.tasks.train.bundle:341", "Training Finished....")
        + returned(0),
        "gpu_out_of_memory",
        1,
    ),
    "Auto3DSeg prints the child's errors before its progress": (
        traceback("subprocess.CalledProcessError: Command '['torchrun']' returned non-zero exit status 1.")
        + DIRECT
        + traceback(f"RuntimeError: subprocess call error 1: {traceback(OOM) + torchrun(1)}, {steps()}"),
        "gpu_out_of_memory",
        1,
    ),
    "duplicate": (
        nccl("ncclInvalidUsage: invalid usage.", "Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 1000"),
        "duplicate_gpu",
        1,
    ),
    "older duplicate": (
        "node1:7:9 [0] init.cc:573 NCCL WARN Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000\n"
        + traceback("RuntimeError: NCCL error in: ProcessGroupNCCL.cpp:911, invalid usage, NCCL version 2.7.8"),
        "duplicate_gpu",
        None,
    ),
    "NCCL without shared memory": (
        nccl("ncclSystemError: System call failed.", "Error while creating shared memory segment /dev/shm/nccl-x"),
        "shared_memory",
        1,
    ),
    "NCCL without GPU memory": (
        nccl("ncclUnhandledCudaError: Call to CUDA function failed.", "Cuda failure 2 'out of memory'"),
        "gpu_out_of_memory",
        1,
    ),
    "NCCL without a route": (
        nccl("ncclSystemError: System call failed.", "socketStartConnect: Connect to node2 failed"),
        "interconnect",
        1,
    ),
    "NCCL secondary": (nccl("ncclRemoteError: A call failed.", "socketProgress: Connection closed"), "unknown", None),
    "shared memory is no disk": (
        traceback("RuntimeError: unable to write to file </torch_12_34_0>: No space left on device (28)"),
        "shared_memory",
        None,
    ),
    "Windows": (
        "[W socket.cpp:697] [c10d] The client socket has failed to connect to [pc]:29500 (system error: 10049).\n"
        + traceback("RuntimeError: Distributed package doesn't have NCCL built in", file="C:\\nnunet\\train\\new.py"),
        "backend_unavailable",
        None,
    ),
    "our guard": (
        traceback(
            'WrongMode: The pinned DDP mode "default" cannot train UNet: several backward passes',
            0,
        ),
        "wrong_mode",
        0,
    ),
    "our drift check": (
        traceback("WeightsDiverged: The workers' weights have drifted apart"),
        "weights_diverged",
        None,
    ),
    "fault": (traceback("RuntimeError: CUDA error: uncorrectable ECC error encountered", 2), "gpu_fault", 2),
    "watchdog": (steps() + WATCHDOG + torchrun(0, -6), "hang", None),
    "watchdog after an error": (traceback("KeyError: 3", 1) + steps(2) + WATCHDOG + torchrun(0, -6), "exception", 1),
    "barrier names the late rank": (
        traceback("RuntimeError: [Rank 0]: Ranks 3 failed to pass monitoredBarrier in 2000 ms", 0),
        "hang",
        3,
    ),
    "hang behind an empty shard": (
        "[rank1]:workflow.py:276: UserWarning: `dataloader` is empty or the specified `epoch_length` is 0, skip\n"
        + WATCHDOG,
        "empty_batch",
        1,
    ),
    "no batch": (NO_BATCH, "empty_batch", None),
    "no batch because the loader's thread died": (
        in_thread("KeyError: 'label'") + steps(1) + NO_BATCH,
        "exception",
        None,
    ),
    "division by no cases": (
        traceback("ZeroDivisionError: float division by zero", source="n = world / float(len(val_files))"),
        "empty_batch",
        None,
    ),
    "another division": (traceback("ZeroDivisionError: division by zero", source="a / b"), "exception", None),
    "SLURM's memory limit": (
        torchrun(1, -9) + "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\n",
        "host_out_of_memory",
        1,
    ),
    "SLURM's time limit": (
        steps()
        + "slurmstepd: error: *** JOB 7 ON node1 CANCELLED AT 2025-03-02T10:00:00 DUE TO TIME LIMIT ***\n"
        + traceback("RuntimeError: DataLoader worker (pid(s) 5) exited unexpectedly", 0),
        "killed",
        None,
    ),
    "closed terminal": (
        traceback("torch.distributed.elastic.multiprocessing.api.SignalException: Process 9 got signal: 1"),
        "killed",
        None,
    ),
    "Ctrl-C": (steps() + traceback("KeyboardInterrupt"), "killed", None),
    "Label's child killed": (REQUEST + steps() + returned(-9), "killed", None),
    "the shell's word": (steps() + "job.sh: line 4:  8123 Killed                  python train.py\n", "killed", None),
    "NaN to the end": (steps() + steps(loss="nan") + FINISHED, "non_finite_loss", None),
    "NaN that passed": (steps(2, "nan") + steps() + FINISHED, None, None),
    "NaN in a metric": (steps() + "val_mean_dice: nan best_loss: inf val_loss: nan\n" + FINISHED, None, None),
    "handled, then finished": (caught(OOM) + steps() + FINISHED, None, None),
    "handled at the top, then finished": (traceback(OOM) + "Retrying with batch 1\nTraining finished\n", None, None),
    "a job script's farewell": (traceback(OOM) + "Training finished\n", "gpu_out_of_memory", None),
    "handled, still running": (caught(OOM) + steps(), "unknown", None),
    "handled, then another error": (caught(OOM) + steps(2) + traceback("KeyError: 1"), "exception", None),
    "handled, then killed": (caught(OOM) + steps() + torchrun(1, -9), "killed", 1),
    "MLflow's warning with a traceback": (
        "WARNING:root:Malformed experiment '2'.\n"
        + caught("mlflow.exceptions.MissingConfigException: Yaml file 'mlruns/2/meta.yaml' does not exist.")
        + traceback("KeyError: 1"),
        "exception",
        None,
    ),
    "a warning just before the crash": ("WARNING:root:slow\n" + traceback(OOM), "gpu_out_of_memory", None),
    "ignored at exit": (
        FINISHED + "Exception ignored in: <function __del__>\n" + caught("AttributeError: x"),
        None,
        None,
    ),
    "words that only mention a cause": (
        "[W reducer.cpp:1300] Warning: find_unused_parameters=True was specified in DDP constructor\n"
        "[W socket.cpp:436] [c10d] The server socket has failed to bind to [::]:29400 (Address already in use).\n"
        "To avoid CUDA out of memory, lower the batch size\n"
        "{'on_error': 'CUDA out of memory', 'retry': 'database is locked'}\n"
        "on_failure: No space left on device\n"
        "2025-03-02 10:00:00 - INFO - Will handle RuntimeError: CUDA out of memory by halving the batch\n"
        "train.py:3: UserWarning: RuntimeError: CUDA out of memory may follow\n",
        "unknown",
        None,
    ),
    "source that mentions a cause": (
        traceback("NameError: name 'e' is not defined", source='if "RuntimeError: CUDA out of memory" in str(e):'),
        "exception",
        None,
    ),
    "a download is no peer": (
        traceback("ConnectionResetError: [Errno 104] Connection reset by peer", file="/env/lib/ssl.py"),
        "exception",
        None,
    ),
    "notebook": (
        "RuntimeError                              Traceback (most recent call last)\n"
        "Cell In[4], line 2\n----> 2 train()\n\nFile /project/net.py:41, in train()\n"
        "     39     ValueError: When the database is locked.\n     40 except MemoryError:\n---> 41 step()\n\n"
        "RuntimeError: CUDA error: an illegal memory access was encountered\n",
        "gpu_fault",
        None,
    ),
    "cut off above": ("    out = net(x)\n" + OOM, "gpu_out_of_memory", None),
    "cut off below": (traceback("", source='raise RuntimeError("CUDA out of memory")'), "unknown", None),
    "only Ignite's line": (
        f"ERROR:ignite.engine.engine.SupervisedTrainer:Engine run is terminating due to exception: {UNUSED[14:]}",
        "unused_parameters",
        None,
    ),
    "only the message": ("CUDA out of memory. Tried to allocate 2.00 GiB\n", "gpu_out_of_memory", None),
    "wrapped by a terminal": (
        traceback("RuntimeError: in the third step that failed, Expected all tens\nors to be on the same device"),
        "wrong_device",
        None,
    ),
    "after a progress bar": (f" 40%|####  | 4/10 [00:02<00:03,  1.9it/s]{OOM}", "gpu_out_of_memory", None),
    "an error of another name": (traceback("socket.timeout: timed out"), "exception", None),
    "failed, then another failure": (
        REQUEST + spawn(0, UNUSED) + returned(1) + REQUEST + spawn(1, OOM) + returned(1),
        "gpu_out_of_memory",
        1,
    ),
    "failed, then finished": (REQUEST + spawn(0, UNUSED) + returned(1) + REQUEST + steps() + returned(0), None, None),
    "failed, then cut off": (REQUEST + spawn(0, UNUSED) + returned(1) + REQUEST, "unused_parameters", 0),
    "validation's end is not the end": (
        steps() + LABEL.format("ignite.engine.engine.SupervisedEvaluator:988", "Engine run complete."),
        "unknown",
        None,
    ),
    "Label's status": ('{"status": "DONE"}\n' + steps(), None, None),
    "in a sentence": (f"When I train I get this: {OOM}", "gpu_out_of_memory", None),
    "a mention in a logger's record": (LABEL.format("app", "CUDA out of memory guard is on"), "unknown", None),
    "empty": ("", "unknown", None),
    **{
        f"closing lines for {cause}": (closing_lines(cause), cause, 1)
        for cause in ("bad_case", "label_out_of_range", "transform_failed", "shape_mismatch", "config_error")
    },
}
