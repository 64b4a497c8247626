"""Which remedy follows which failure, on made-up attempts and inventories."""

import itertools
import json
from dataclasses import asdict, replace

import pytest

from monai_ddp_ext.auto3dseg.settings import parse_settings
from monai_ddp_ext.devices import Gpu, Placement
from monai_ddp_ext.diagnose.job.records import ChainedError, Ending, Outcome, Raised, WorkerRecord
from monai_ddp_ext.diagnose.job.root_cause import Verdict
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.launch import Job
from monai_ddp_ext.memory.advice import gpu_figures
from monai_ddp_ext.memory.policy import LessMemory
from monai_ddp_ext.memory.remedies import Facts, Remedies, Spec, next_remedies
from monai_ddp_ext.options import parse_options
from monai_ddp_ext.variables import MEMORY

GIB = 2**30
GPU, RAM = "gpu_out_of_memory", "host_out_of_memory"
CUDA = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.00 GiB. GPU 0 has a total capacity of 15.77 GiB "
    "of which 1.00 GiB is free. Including non-PyTorch memory, this process has 14.77 GiB memory in use. {}Of the "
    "allocated memory 13.00 GiB is allocated by PyTorch, and {} is reserved by PyTorch but unallocated."
)
TRAINING = {"phase": "train", "samples": 4}


class Trial:
    """Plays the workers for a policy: rank 1 fails, and both say what the real ones would."""

    def __init__(self, folder, setting="auto", free=15 * GIB, name="V100", may_restart=True, env=None):
        placement = Placement(2, tuple(Gpu(n, str(n), name=name, total=16 * GIB, free=free) for n in range(2)))
        self.policy = LessMemory(setting, placement, folder, may_restart, Facts())
        self.job = Job(["-m", "train"], placement, env={**(env or {}), **self.policy.variables(env or {})})

    @property
    def remedies(self):
        return Spec.from_json(self.job.env[MEMORY]).remedies

    def ends(self, cause, failure=TRAINING, **facts):
        trainer = {"memory_trainer": {"model": "#1", "remedies": asdict(self.remedies)}}
        error = Raised(0, [ChainedError("raised", CUDA.format("", "512.00 MiB"))])
        first = WorkerRecord(0, notices=[trainer, {"memory_facts": facts}])
        second = WorkerRecord(1, error=error, notices=[{"memory_failure": failure}])
        verdict = cause and Verdict.of(cause, 1, "the error")
        self.verdict, restart = self.policy.after(verdict, Outcome([first, second], [Ending("failed")]), self.job)
        self.job = restart.job if restart else self.job
        return restart


def test_training_takes_only_what_keeps_the_result_and_then_names_the_split(tmp_path):
    trial = Trial(tmp_path, env={"PYTORCH_CUDA_ALLOC_CONF": "garbage_collection_threshold:0.8"})
    assert "expandable segments" in trial.ends(GPU).message
    assert trial.job.env["PYTORCH_CUDA_ALLOC_CONF"] == "garbage_collection_threshold:0.8,expandable_segments:True"
    assert "Activations wait in RAM" in trial.ends(GPU).message
    assert not trial.ends(GPU) and trial.remedies.samples is None
    assert trial.verdict.remedy.startswith("It needed at least 16.0 GiB of GPU memory, and 14.5 GiB was free for it.")
    assert "patch size" in trial.verdict.remedy and "--memory split" in trial.verdict.remedy


def test_a_split_halves_the_part_down_to_one_sample(tmp_path):
    trial, parts = Trial(tmp_path, "split"), []
    while trial.ends(GPU, {"phase": "train", "samples": trial.remedies.samples or 5}):
        parts.append(trial.remedies.samples)
    assert parts == [None, None, 3, 2, 1] and "split" not in trial.verdict.remedy


@pytest.mark.parametrize("conf", ["expandable_segments:False", "backend:cudaMallocAsync"])
def test_the_users_allocator_is_left_alone(tmp_path, conf):
    trial = Trial(tmp_path, env={"PYTORCH_ALLOC_CONF": conf})
    trial.ends(GPU)
    assert trial.remedies == Remedies(activations_in_ram=True) and "PYTORCH_CUDA_ALLOC_CONF" not in trial.job.env


def test_activations_that_ram_cannot_hold_end_as_the_gpus_failure(tmp_path):
    for setting in ("auto", "split"):
        trial = Trial(tmp_path, setting)
        assert trial.ends(GPU) and trial.ends(GPU)
        assert trial.ends(RAM, has_cache=True) and trial.ends(RAM, has_cache=True)
        assert bool(trial.ends(RAM, has_cache=True)) == (setting == "split")
        assert trial.verdict.cause == GPU and "RAM cannot hold" in trial.verdict.evidence
    assert (trial.remedies.activations_in_ram, trial.remedies.samples) == (False, 2)


def test_a_validation_that_cannot_run_on_the_cpu_ends_as_the_gpus_failure(tmp_path):
    trial, validation = Trial(tmp_path), {"phase": "validate", "is_sliding": True}
    assert trial.ends(GPU, validation) and trial.remedies.validate_on_cpu
    assert not trial.ends("wrong_device", validation)
    assert trial.verdict.cause == GPU and "roi_size" in trial.verdict.remedy


def test_without_checkpoints_nothing_restarts_and_the_remedy_names_the_flag(tmp_path):
    trial = Trial(tmp_path, may_restart=False)
    assert not trial.ends(GPU, {}) and "--resume auto" in trial.verdict.remedy
    assert not trial.ends("exception", {}) and "--resume" not in trial.verdict.remedy


def test_the_next_training_starts_with_what_worked_on_such_gpus(tmp_path):
    trial = Trial(tmp_path, "split")
    assert all(trial.ends(cause, has_cache=True) for cause in (GPU, GPU, GPU, RAM)) and not trial.ends(None)
    worked = Remedies(expandable_segments=True, activations_in_ram=True, samples=2)
    assert Trial(tmp_path, "split").remedies == worked
    assert "expandable_segments:True" in Trial(tmp_path).job.env["PYTORCH_CUDA_ALLOC_CONF"]
    assert Trial(tmp_path).remedies == replace(worked, samples=None)
    assert Trial(tmp_path, name="A100").remedies == Trial(tmp_path, free=16 * GIB).remedies == Remedies()
    for damaged in ("", "[]", json.dumps({"format": 2})):
        (tmp_path / "memory.json").write_text(damaged)
        assert Trial(tmp_path).remedies == Remedies()


def test_the_restarts_are_bounded_whatever_the_workers_say():
    causes = [GPU, RAM, "shared_memory", "open_files"]
    for phase, order in itertools.product(("train", "validate", "handler", None), itertools.permutations(causes)):
        facts = Facts(phase, 8, 16, True, True, True, 8, False, True)
        seen = [Remedies()]
        for cause in order:
            while more := next_remedies(seen[-1], cause, facts, may_split=True, may_use_ram=True):
                assert more not in seen
                seen.append(more)
        assert len(seen) <= 12


@pytest.mark.parametrize("cause", [GPU, RAM, "shared_memory", "open_files", "killed"])
def test_no_restart_if_no_remedy_could_change_anything(cause):
    assert next_remedies(Remedies(), cause, Facts(), may_split=True, may_use_ram=True) is None


def test_the_figures_of_torchs_message():
    assert gpu_figures(CUDA.format("", "2.50 GiB")).endswith("16.5 GiB was free for it, but not in one piece.")
    assert gpu_figures(CUDA.format("14.00 GiB allowed; ", "2.50 GiB")).endswith("14.0 GiB was free for it.")
    assert gpu_figures("CUBLAS_STATUS_ALLOC_FAILED") == ""


def test_the_setting():
    assert parse_options({"Memory": " Split "}).memory == "split" and parse_options({"memory": False}).memory == "off"
    with pytest.raises(UsageError, match="Did you mean 'split'"):
        parse_options({"memory": "splitt"})
    with pytest.raises(UsageError, match="cannot be 'split' in Auto3DSeg"):
        parse_settings({"memory": "split"})
