"""The parts of torch and Python, not all public, that the launcher relies on."""

import json
import multiprocessing
import os
import runpy
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing import ProcessFailure
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from monai_ddp_ext.cli.run import command
from monai_ddp_ext.compat import torch as torch_compat
from monai_ddp_ext.compat.installed import version
from monai_ddp_ext.devices.binding import spawn_index
from monai_ddp_ext.launch.worker import stack_reporter
from tests.ddp.running import ranks


def test_run_takes_every_flag_of_torchrun():
    ours = {name for option in command.params for name in option.opts}
    theirs = {
        name.replace("_", "-") for action in torchrun.get_args_parser()._actions for name in action.option_strings
    }
    assert theirs - ours == {"-h", "--help"} | ({"--print-completion"} & theirs)


@pytest.mark.skipif(version("torch") < (2, 9), reason="--numa-binding came with torch 2.9")
def test_popen_gets_the_command_once_it_is_bound():
    """`SubprocessHandler._popen`. Without a GPU there is nothing to bind to, and the command goes on unchanged."""
    args = torchrun.get_args_parser().parse_args(["--numa-binding=node", f"--log-dir={os.devnull}", "script"])
    options, started = torchrun.config_from_args(args)[0].numa_options, []
    options = type(options)(options.affinity_mode, should_fall_back_if_binding_fails=True)
    torch_compat.start_numa_bound(started.append, ["python", "train.py"], 0, options)
    assert [argv[-2:] for argv in started] == [("python", "train.py")]


def test_stock_elastic_takes_a_secondary_failure_for_the_root_cause():
    failures = {rank: ProcessFailure(rank, 1, code, os.devnull) for rank, code in enumerate((1, -9))}
    failures[1].timestamp = failures[0].timestamp  # within the same second
    assert ChildFailedError("train.py", failures).get_first_failure()[0] == 0


@ranks(1)
def test_a_process_group_counts_its_collective_calls(rank):
    """The groups are found in `_world`, and counted by `_get_sequence_number_for_group`."""
    (before,) = stack_reporter.collectives().values()
    dist.all_reduce(torch.ones(1))
    assert list(stack_reporter.collectives().values()) == [before + 1]


@pytest.mark.skipif(version("torch") < (2, 5) or not dist.is_nccl_available(), reason="this torch has no such report")
def test_nccls_report_has_a_status_for_each_group():
    report = json.loads(torch._C._distributed_c10d._dump_nccl_trace_json(includeCollectives=False))
    assert report["pg_status"] == {} and torch_compat.has_unfinished_collective() is None


@ranks(1)
def test_a_lazy_call_waits_for_cuda_to_start(rank):
    calls = []
    torch.cuda._lazy_call(lambda: calls.append("called"))
    assert not calls and not torch.cuda.is_initialized()


def tell_index(index, answers):
    answers.put((index, spawn_index()))


def test_a_spawned_process_can_find_its_index():
    """It is in the `_args` of a process whose `_target` is torch's."""
    answers = multiprocessing.get_context("fork").SimpleQueue()
    torch.multiprocessing.start_processes(tell_index, args=(answers,), nprocs=2, start_method="fork")
    assert {answers.get(), answers.get(), spawn_index()} == {(0, 0), (1, 1), None}


def test_runpy_runs_a_module_in_main(tmp_path, monkeypatch):
    (tmp_path / "some_module.py").write_text("ran_as = __name__")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", main := type(sys)("__main__"))
    runpy._run_module_as_main("some_module", False)
    assert main.ran_as == "__main__"


def test_a_thread_can_see_another_threads_stack_and_error():
    seen, ours = [], threading.get_ident()
    looker = threading.Thread(target=lambda: seen.extend([sys._current_frames(), sys._current_exceptions()]))
    try:
        raise KeyError("label")
    except KeyError as error:
        looker.start()
        looker.join()
        frames, errors = seen
        assert ours in frames and (errors[ours] is error or errors[ours][1] is error)
