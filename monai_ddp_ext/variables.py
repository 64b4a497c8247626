"""The names of all our environment variables. Only `SUPERVISION` is for users."""

SUPERVISION = "MONAI_DDP_SUPERVISION"  # "off" trains on one worker, as on Windows

# From the supervisor to its workers.
CHANNEL = "MONAI_DDP_CHANNEL"  # the inherited socket for messages
JOB_MARK = "MONAI_DDP_JOB"  # finds every process of a job, however it was started
SETUP = "MONAI_DDP_SETUP"  # "module:function", to call before the script
EXAMINER = "MONAI_DDP_EXAMINER"  # "module:function", which looks into the script's error
PRELOAD = "MONAI_DDP_PRELOAD"  # "module:function", to call before any library is imported
INSTRUMENT = "MONAI_DDP_INSTRUMENT"  # "module:function", which gives a context manager for the script
STATE_DIR = "MONAI_DDP_STATE_DIR"
STATUS = "MONAI_DDP_STATUS"  # the port for messages on progress, and the token that they carry
DEVICE = "MONAI_DDP_DEVICE"
BACKEND = "MONAI_DDP_BACKEND"
# Without supervision: the file that takes the place of the socket, and the process that the worker must not outlive.
MESSAGE_FILE = "MONAI_DDP_MESSAGE_FILE"
PARENT = "MONAI_DDP_PARENT"

# From `run_training` to its workers.
SPEC = "MONAI_DDP_SPEC"  # the `WorkerContext`, as JSON
SEED = "MONAI_DDP_SEED"  # for a script that seeds nothing itself
SCRIPT_FLAGS = "MONAI_DDP_SCRIPT_FLAGS"  # the `ScriptFlags` of `monai-ddp run`, as JSON
STORE_POLICY = "MONAI_DDP_STORE"  # what the user allows to be done to an MLflow store
MEMORY = "MONAI_DDP_MEMORY"  # unless memory=off: the remedies to apply, as JSON
SKIPPED = "MONAI_DDP_SKIPPED"  # under cases=skip: a key for each case to leave out
SKIPPED_NAMES = "MONAI_DDP_SKIPPED_NAMES"  # the same in words, for the MLflow run

SERVER_MASK = "MONAI_DDP_SERVER_MASK"  # a MONAI Label server's own CUDA_VISIBLE_DEVICES, which a request overwrites
