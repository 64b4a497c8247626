"""Orders of events that real processes produce only now and then. `tests/launch` has the real ones."""

import io
import itertools
import json
from dataclasses import asdict

import pytest

from monai_ddp_ext.diagnose.job.records import ChainedError, Ending, Outcome, Raised, WorkerRecord
from monai_ddp_ext.diagnose.job.root_cause import root_cause
from monai_ddp_ext.diagnose.logs.explain import explain
from monai_ddp_ext.diagnose.report import Attempt, Report
from tests.diagnose import written_logs as written

SECONDARY = "RuntimeError: [../gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4242"


def raised(rank, time, text, *during):
    chain = [ChainedError("raised", text), *(ChainedError("context", each) for each in during)]
    return WorkerRecord(rank, error=Raised(time, chain), exit_code=1, ended=time + 1, returned=time)


def died(rank, time, code, **facts):
    return WorkerRecord(rank, exit_code=code, ended=time, **facts)


def verdict(*records):
    outcome = Outcome(list(records), [Ending("failed")])
    return root_cause(Outcome.from_dict(json.loads(json.dumps(asdict(outcome)))))


@pytest.mark.parametrize("times", itertools.permutations([1.0, 2.0, 3.0]))
def test_secondary_failures_and_our_own_signals_are_never_blamed(times):
    found = verdict(
        raised(0, times[0], SECONDARY),
        died(1, times[1], -6, stderr=f"terminate called after throwing\n  what(): {SECONDARY}"),
        raised(2, times[2], "KeyError: 'label'"),
        died(3, 0.0, -9, ended_by_us=True),
    )
    assert (found.rank, found.evidence) == (2, "KeyError: 'label'")


def test_an_error_raised_while_handling_a_secondary_failure_is_secondary():
    assert verdict(raised(0, 1.0, "NameError: name 'log' is not defined", SECONDARY), died(1, 2.0, -11)).rank == 1


def test_a_kill_comes_before_an_error_that_a_peer_raised_just_earlier():
    assert verdict(raised(0, 1.0, "RuntimeError: training step failed"), died(1, 1.01, -9)).rank == 1


def test_an_error_that_was_being_handled_counts_only_if_nothing_else_does():
    handling = raised(0, 1.0, SECONDARY, "FileNotFoundError: cache")
    assert verdict(handling, died(1, 2.0, -9)).rank == 1
    assert verdict(handling, raised(1, 2.0, SECONDARY)).evidence == "FileNotFoundError: cache"


def test_secondary_failures_alone_blame_no_rank():
    found = verdict(raised(0, 1.0, SECONDARY), raised(1, 2.0, SECONDARY))
    assert (found.cause, found.rank, found.transient) == ("interconnect", None, True)


def test_the_kernels_kill_is_told_from_any_other():
    assert verdict(died(0, 1.0, -9)).cause == "killed"
    assert verdict(died(0, 1.0, -9, memory_ran_out=True)).cause == "host_out_of_memory"
    loader = raised(0, 1.0, "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.")
    loader.memory_ran_out = True
    assert verdict(loader).cause == "host_out_of_memory"


@pytest.mark.parametrize(
    ("printed", "error", "cause", "transient"),
    [
        (written.SCATTER, written.CUDNN, "label_out_of_range", False),
        (written.OLD_GPU, written.CUDNN, "unsupported_gpu", False),
        (written.KERNEL.format("Indexing", "srcIndex < srcSelectDimSize"), written.ASSERTED, "exception", False),
        ("", written.CUDNN, "gpu_fault", True),
        ("", written.PIN_MEMORY, "open_files", False),
        (written.in_thread(written.OOM), written.PIN_MEMORY, "gpu_out_of_memory", False),
        (written.caught("MemoryError"), written.DEAD_WORKER, "host_out_of_memory", False),
        ("", written.DEAD_WORKER, "unknown", True),
    ],
    ids=range(8),
)
def test_what_a_worker_printed_explains_its_error_as_in_a_log(printed, error, cause, transient):
    record = raised(1, 1.0, error)
    record.stderr = printed + written.traceback(error)
    found, explained = verdict(raised(0, 0.5, SECONDARY), record), explain(io.StringIO(record.stderr))
    assert (found.cause, found.rank, found.transient) == (cause, 1, transient)
    assert (explained.cause, explained.summary, explained.remedy) == (cause, found.summary, found.remedy)


def test_a_handled_import_error_is_not_blamed_for_a_crash():
    assert verdict(died(0, 1.0, -11, stderr="ModuleNotFoundError: No module named 'triton'")).cause == "killed"


def test_a_shells_exit_code_is_decoded():
    assert "SIGSEGV" in verdict(died(0, 1.0, 139)).evidence


def test_the_closing_lines_are_few_and_name_worker_device_error_and_remedy():
    record = raised(1, 1.0, "torch.OutOfMemoryError: CUDA out of memory.\n" + "Tried to allocate 2 GiB.\n" * 99)
    record.device, record.phase = "GPU 3", "train"
    outcome = Outcome([raised(0, 0.5, SECONDARY), record], [Ending("failed")])
    report = Report().after(Attempt.of(outcome, root_cause(outcome), started=0))
    headline, evidence, remedy = report.message().splitlines()
    assert headline == "Training failed on worker 1 (GPU 3) while training: out of GPU memory."
    assert (evidence, remedy) == (report.evidence, report.remedy)
    assert [worker["state"] for worker in report.to_dict()["attempts"][0]["workers"]] == ["lost_peer", "failed"]
