"""The parts of torch, not all public, that the launcher stands on."""

import inspect
import multiprocessing
import os
import runpy

import torch
import torch.distributed as dist
from torch.distributed import run as torchrun
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import PContext, ProcessFailure
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

from monai_ddp_ext.cli.run import command
from monai_ddp_ext.devices.binding import spawn_index
from monai_ddp_ext.launch import witness


def test_run_takes_every_flag_of_torchrun():
    ours = {name for option in command.params for name in option.opts}
    theirs = {
        name.replace("_", "-") for action in torchrun.get_args_parser()._actions for name in action.option_strings
    }
    assert theirs - ours == {"-h", "--help"} | ({"--print-completion"} & theirs)


def test_an_agent_can_be_driven_one_step_at_a_time():
    for step in (LocalElasticAgent._rendezvous, LocalElasticAgent._start_workers):
        assert list(inspect.signature(step).parameters) == ["self", "worker_group"]
    assert list(inspect.signature(LocalElasticAgent._assign_worker_ranks).parameters)[1] == "store"
    assert "spec.max_restarts - self._remaining_restarts" in inspect.getsource(LocalElasticAgent._start_workers)


def test_every_worker_is_started_through_popen():
    assert list(inspect.signature(SubprocessHandler._popen).parameters) == ["self", "args", "env"]
    before_start = inspect.getsource(SubprocessHandler.__init__).partition("self._popen(")[0]
    assert all(f"self.{name} =" in before_start for name in ("_stdout", "_stderr", "local_rank_id"))


def test_the_threads_that_copy_log_files_can_be_reached():
    assert "self._tail_logs = " in inspect.getsource(PContext.__init__)


def test_elastic_leaves_signals_alone_outside_the_main_thread():
    assert "threading.current_thread() is threading.main_thread()" in inspect.getsource(PContext.start)


def test_stock_elastic_takes_a_peers_echo_for_the_root_cause():
    failures = {rank: ProcessFailure(rank, 1, code, os.devnull) for rank, code in enumerate((1, -9))}
    failures[1].timestamp = failures[0].timestamp  # within the same second
    assert ChildFailedError("train.py", failures).get_first_failure()[0] == 0


def test_a_process_group_counts_its_collective_calls():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        (before,) = witness._collectives().values()
        dist.all_reduce(torch.ones(1))
        assert list(witness._collectives().values()) == [before + 1]
    finally:
        dist.destroy_process_group()


def tell_index(index, answers):
    answers.put((index, spawn_index()))


def test_a_spawned_process_can_find_its_index():
    answers = multiprocessing.get_context("fork").SimpleQueue()
    torch.multiprocessing.start_processes(tell_index, args=(answers,), nprocs=2, start_method="fork")
    assert {answers.get(), answers.get(), spawn_index()} == {(0, 0), (1, 1), None}


def test_python_runs_modules_through_runpy():
    assert list(inspect.signature(runpy._run_module_as_main).parameters) == ["mod_name", "alter_argv"]
