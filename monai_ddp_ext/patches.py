"""Every process-wide change that we make to a library: replaced attributes and global hooks. Imports no library."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Patch(NamedTuple):
    target: str
    reason: str
    test: str
    """The test that pins it, under `tests/`."""


PATCHES = {
    # In a worker that has a GPU.
    "thread_device": Patch(
        "threading.setprofile",
        "The current CUDA device belongs to a thread, and a new thread starts on GPU 0.",
        "devices/test_binding.py::test_the_device_holds_for_new_threads_and_for_checkpoints",
    ),
    "checkpoint_device": Patch(
        "torch.serialization.register_package",
        "torch.load puts a tensor on the GPU that it was saved from, which is usually rank 0's.",
        "devices/test_binding.py::test_the_device_holds_for_new_threads_and_for_checkpoints",
    ),
    # In a supervised worker.
    "stack_signal": Patch(
        "faulthandler.register",
        "No Python thread can report the stack while compiled code holds the interpreter lock.",
        "launch/test_hangs.py::test_a_worker_stuck_with_the_interpreter_lock_still_shows_its_line",
    ),
    "after_import": Patch(
        "sys.meta_path",
        "torch gets its device and its seed once the script imports it, which may be after setting variables.",
        "training/test_run.py::test_a_restart_draws_what_the_first_attempt_drew",
    ),
    "import_without_gc": Patch(
        "gc.disable, while torch or MONAI is being imported",
        "Collections take a sixth of that time, at every restart.",
        "launch/test_garbage.py::test_nothing_is_collected_during_the_import_and_everything_can_be_after_it",
    ),
    # In a supervised worker, and once an AutoDDP spans all ranks.
    "ignite_setup": Patch(
        "ignite.distributed's count of the workers on a node",
        "Ignite counts them with a collective at its first use, which hangs in a saver that only rank 0 builds.",
        "launch/test_handlers_on_one_rank.py::test_a_saver_on_rank_0_only_hangs_the_stock_stack_and_trains_here",
    ),
    # In a supervised worker, unless `cases` is off.
    "batch_indices": Patch(
        "the iterators of torch's DataLoader and of MONAI's ThreadBuffer",
        "A batch need carry no file name, and a loader's worker passes on only the text of its error.",
        "data/test_naming.py::test_a_case_is_named_wherever_it_is_loaded",
    ),
    "loader_thread_error": Patch(
        "threading.excepthook",
        "When its thread fails, ThreadDataLoader ends the epoch without an error, and SmartCacheDataset hangs.",
        "data/test_naming.py::test_a_case_is_named_wherever_it_is_loaded",
    ),
    "skip_cases": Patch(
        "MONAI's datasets and partition_dataset, under cases=skip",
        "A script, a template or a config builds its own data lists.",
        "data/test_skipping.py::test_a_bad_case_is_left_out_and_comes_back",
    ),
    # In a supervised worker, unless `memory` is off. The last two only once memory has run out.
    "cache_what_fits": Patch(
        "how CacheDataset and SmartCacheDataset fill their caches",
        "They know nothing of the RAM that is free, and an app, a config or a template builds its own.",
        "memory/test_cache.py::test_a_cache_that_is_cut_gives_the_same_cases",
    ),
    "lost_batches": Patch(
        "multiprocessing's Queue._on_queue_feeder_error, and sys.excepthook",
        "A loader's worker that runs out of open files or shared memory drops the batch, and the training hangs.",
        "memory/test_limits.py::test_a_low_hard_limit_on_open_files",
    ),
    "smaller_loaders": Patch(
        "torch.utils.data.DataLoader.__iter__, and get_worker_info while a batch is collated",
        "A template does not hand us its loaders, and they always pass batches through shared memory.",
        "memory/test_limits.py::test_a_small_dev_shm",
    ),
    "smaller_validation": Patch(
        "monai.engines.workflow.Workflow.run",
        "A user's own handler may run an evaluator that the trainer does not know.",
        "memory/test_validation.py::test_the_scores_stay_the_same",
    ),
    # While `ResilienceHandler` or `Resumable` trains.
    "stop_signals": Patch(
        "the handlers of SIGTERM, SIGUSR1 and SIGINT",
        "All ranks must finish the same step and save before they end.",
        "training/test_signals.py::test_a_signal_to_every_process_loses_no_step",
    ),
    "loader_worker_signals": Patch(
        "os.register_at_fork",
        "A scheduler also signals a loader's workers, and torch ends the step when one dies.",
        "training/test_signals.py::test_a_signal_to_every_process_loses_no_step",
    ),
    # In a script's worker, under `monai-ddp run --mode` or `--resume`; the first also in an Auto3DSeg worker.
    "script_ddp": Patch(
        "torch.nn.parallel.DistributedDataParallel.__init__",
        "A script builds torch's DDP with fixed flags, which fail on unused parameters.",
        "instrument/test_script.py::test_unused_parameters_fail_as_today_and_train_with_the_flag",
    ),
    "script_trainer": Patch(
        "monai.engines.workflow.Workflow.run",
        "A script does not hand us its trainers.",
        "instrument/test_script.py::test_a_later_job_continues_at_the_step_and_trains_no_fold_again",
    ),
    "script_step": Patch(
        "torch.optim.optimizer.register_optimizer_step_pre_hook",
        "A hand-written loop must learn at its first step, not at its end, that nothing saves it.",
        "instrument/test_script.py::test_unused_parameters_fail_as_today_and_train_with_the_flag",
    ),
    # In a bundle's worker, under a launcher.
    "bundle_set_device": Patch(
        "torch.cuda.set_device",
        "A multi-GPU config calls it on CPU workers too.",
        "bundle/test_overlay.py::test_two_workers_train_as_one_does",
    ),
    "bundle_process_group": Patch(
        "torch.distributed.init_process_group",
        "We join the group before the config is evaluated, and the config joins it again.",
        "bundle/test_overlay.py::test_two_workers_train_as_one_does",
    ),
    # Once AutoDDP runs in mode "auto" on several ranks.
    "collective_order": Patch(
        "torch.ops.c10d",
        "NCCL can deadlock if another collective and a bucket are launched in a different order on two ranks.",
        "ddp/test_launch_order.py::test_a_head_that_one_rank_skips_beside_a_layer_with_a_collective",
    ),
    "average_before_step": Patch(
        "torch.optim.optimizer.register_optimizer_step_pre_hook",
        "A rank whose loss bypassed the network must still join the average that the others wait for.",
        "ddp/test_loops.py::test_a_constant_loss_on_one_rank",
    ),
    # Once we connect to an MLflow store.
    "mlflow_random": Patch(
        "the `random` of three MLflow modules",
        "MLflow draws from the global generator, which a resumed training must replay.",
        "upstream/test_mlflow_handler.py::test_a_run_name_is_not_drawn_from_the_global_generator",
    ),
    "mlflow_retries": Patch(
        "mlflow.environment_variables.MLFLOW_HTTP_REQUEST_MAX_RETRIES and _TIMEOUT",
        "MLflow retries a dead server for minutes, and repeats a write whose answer was lost.",
        "upstream/test_mlflow_handler.py::test_retries_are_off_in_a_delivery_and_nowhere_else",
    ),
    "mlflow_log_filter": Patch(
        "the loggers of MLflow's database and of urllib3",
        "They log every failed delivery, and an outage should cost one warning.",
        "handlers/test_mlflow_server.py::test_an_outage_costs_one_warning_and_no_point",
    ),
    "mlflow_links": Patch(
        "the `sys` of MLflow's tracking client",
        "Its 'View run' line holds the URI's password, and a stream that refuses the line keeps the run from ending.",
        "upstream/test_mlflow_handler.py::test_mlflow_writes_its_links_through_the_sys_that_we_replace",
    ),
    # In a supervised worker, in MONAI Label, and once a tracking URI has a password or a token.
    "redacted_logs": Patch(
        "logging.setLogRecordFactory, and sys.excepthook",
        "MONAI Label logs the tracking URI and each request, and MLflow's errors quote the URI.",
        "tracking/test_credentials.py::test_log_records_and_uncaught_errors",
    ),
    # In a MONAI Label server that refuses to start.
    "server_traceback": Patch(
        "sys.tracebacklimit",
        "The server's own traceback would bury the message about the wrong setting.",
        "label/test_stacks.py::test_the_server_refuses_to_start_with_one_message",
    ),
    # In a process that uses an Auto3DSeg algo.
    "ensemble_on_cpu": Patch(
        "monai.apps.auto3dseg.EnsembleRunner.run",
        "It counts CPU workers as GPUs, and fails on NCCL.",
        "auto3dseg/test_training.py::test_ours_finishes_with_all_three_and_ensembles",
    ),
    "normalisation_inverse": Patch(
        "monai.transforms.NormalizeIntensity.inverse",
        "From MONAI 1.6 it scales a template's predictions by the image's statistics.",
        "upstream/test_auto3dseg.py::test_monai_inverts_the_images_normalisation_on_predictions",
    ),
    # In an Auto3DSeg worker.
    "template_imports": Patch(
        "builtins.__import__",
        "Templates count GPUs to find the number of workers, and ask every GPU for its memory.",
        "auto3dseg/test_training.py::test_a_template_with_other_habits_is_tracked_but_not_trained_twice_over",
    ),
    "template_process_group": Patch(
        "torch.distributed.init_process_group",
        "Templates hard-code NCCL, and a timeout that cannot tell a hang from a slow validation.",
        "auto3dseg/test_training.py::test_ours_finishes_with_all_three_and_ensembles",
    ),
    "template_sync_batchnorm": Patch(
        "torch.nn.SyncBatchNorm.convert_sync_batchnorm",
        "SyncBatchNorm needs GPUs. On the CPU, AutoDDP still gives all workers the same running statistics.",
        "upstream/test_torch_internals.py::test_ddp_refuses_sync_batchnorm_on_the_cpu",
    ),
    "template_step": Patch(
        "torch.optim.optimizer.register_optimizer_step_pre_hook",
        "A template has no other place to check that it joined a process group, or to log the DDP mode.",
        "auto3dseg/test_training.py::test_a_template_with_other_habits_is_tracked_but_not_trained_twice_over",
    ),
    "template_heartbeat": Patch(
        "torch's global hooks on forward passes and optimizer steps",
        "A template's loop has no events from which to report progress.",
        "auto3dseg/test_training.py::test_a_full_gpu_is_named_and_the_algo_is_untrained_until_it_is_continued",
    ),
    "template_nan": Patch(
        "torch.nn.modules.module.register_module_forward_pre_hook",
        "A template does not hand us its network, which we check for NaN.",
        "training/test_template_nan.py::test_nan_stops_a_loop_when_it_validates",
    ),
    "template_optimizer": Patch(
        "torch.amp.GradScaler.__init__, and torch's global hook on optimizer steps",
        "A template neither saves nor hands us its optimizer and its scaler.",
        "auto3dseg/test_restart_state.py::test_the_optimizer_the_scaler_and_the_schedule_go_on",
    ),
    "template_best_model": Patch(
        "yaml.dump_all",
        "Only the row that a template appends to progress.yaml tells whether its new best model is better.",
        "auto3dseg/test_restart_state.py::test_a_worse_model_never_replaces_the_best",
    ),
    "template_mlflow": Patch(
        "mlflow's functions that start a run, log to it and end it",
        "They stop a training when the store fails, and mark a crashed worker's run FINISHED.",
        "auto3dseg/test_training.py::test_ours_finishes_with_all_three_and_ensembles",
    ),
}


def install(name: str, apply: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Install the patch `name` by calling `apply(*args, **kwargs)`. One that `PATCHES` lacks is refused.

    Example::

        patches.install("ensemble_on_cpu", setattr, EnsembleRunner, "run", run)
        patches.install("average_before_step", register_optimizer_step_pre_hook, hook)
    """
    if name not in PATCHES:
        raise LookupError(f"The patch '{name}' is not in PATCHES. Add it, with its reason and its test.")
    return apply(*args, **kwargs)
