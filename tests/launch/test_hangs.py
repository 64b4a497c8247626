"""Real stalls, and long waits that are none, under a timeout of one second."""

import pytest

SHORT = {"hang_timeout": 1}


def test_long_work_of_any_kind_is_no_hang(attempts):
    verdict = attempts(
        """
        import subprocess, threading
        def for_a_while(step):
            end = time.monotonic() + 1.8
            while time.monotonic() < end: step()
        def write():
            with open("slow_disk", "a") as file: file.write("x")
            time.sleep(0.2)
        def compute_in_child():
            subprocess.run([sys.executable, "-c", "import time\\nwhile time.process_time() < 1.5: pass"])
        def hold_the_lock():
            sum(range(10**8))
        for work in (lambda: for_a_while(int), lambda: for_a_while(write), compute_in_child, hold_the_lock):
            heartbeat("validate")
            if rank == 0: work()
            dist.barrier()
        for _ in range(8):  # idle, silent and without heartbeats, but stepping
            time.sleep(0.25)
            dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
        """,
        group=True,
        **SHORT,
    )
    assert verdict is None


@pytest.mark.end_to_end
def test_a_deadlock_under_ddp_names_the_rank_and_its_line(attempts):
    verdict = attempts(
        """
        import threading
        network, lock = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1)), threading.Lock()
        for step in range(4):
            if rank == 1 and step == 2:
                with lock: lock.acquire()
            network(torch.ones(2)).sum().backward()
        """,
        group=True,
        **SHORT,
    )
    assert (verdict.cause, verdict.rank, verdict.transient) == ("hang", 1, True)
    assert "`with lock: lock.acquire()`" in verdict.evidence


def test_waiting_that_burns_cpu_as_on_nccl_hides_no_hang(attempts):
    verdict = attempts(
        """
        if rank == 0: time.sleep(60)
        work = dist.all_reduce(torch.ones(1), async_op=True)
        while not work.is_completed(): pass
        """,
        group=True,
        **SHORT,
    )
    assert (verdict.cause, verdict.rank) == ("hang", 0)
    assert "time.sleep(60)" in verdict.evidence


def test_an_error_held_back_by_a_finally_is_the_cause(attempts):
    verdict = attempts(
        """
        other = dist.new_group()
        try:
            assert rank == 0, "no label"
            dist.barrier()
        finally:
            dist.barrier(other)
        """,
        group=True,
        **SHORT,
    )
    assert (verdict.cause, verdict.rank) == ("exception", 1)
    assert "AssertionError: no label" in verdict.evidence


def test_a_worker_stuck_with_the_interpreter_lock_still_shows_its_line(attempts):
    verdict = attempts("import ctypes\nwhile rank: ctypes.PyDLL(None).sleep(60)\ntime.sleep(60)", **SHORT)
    assert (verdict.cause, verdict.rank) == ("hang", 1)
    assert "PyDLL(None).sleep(60)" in verdict.evidence


def test_a_stopped_loader_process_is_named(attempts):
    verdict = attempts(
        """
        if rank == 1 and os.fork() == 0: os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(60)
        """,
        **SHORT,
    )
    assert (verdict.cause, verdict.rank) == ("hang", 1)
    assert "child process" in verdict.evidence


@pytest.mark.parametrize("timeout", ["auto", "off"])
def test_an_idle_script_is_left_alone_without_a_timeout(attempts, timeout):
    assert attempts("time.sleep(2.5)", hang_timeout=timeout) is None


@pytest.mark.extended
def test_missed_heartbeats_end_a_job_without_a_timeout(attempts):
    verdict = attempts("heartbeat('train'); time.sleep(200 * rank); dist.barrier()", group=True)
    assert (verdict.cause, verdict.rank) == ("hang", 1)


# On a GPU a collective returns at once, and the CPU then spins in `.item()` without the interpreter lock.
SPIN = """
        import ctypes, json
        def item():
            os.nice(15)
            libc, lock = ctypes.CDLL(None), ctypes.byref(ctypes.c_int())
            libc.pthread_spin_init(lock, 0), libc.pthread_spin_lock(lock), libc.pthread_spin_lock(lock)
        dist.all_reduce(torch.ones(1))
"""


def test_a_link_that_hangs_is_noticed_though_every_rank_spins(attempts):
    """NCCL's status is made up, in the form that torch's flight recorder writes."""
    body = """
        status = {"pg_status": {"0": {"last_enqueued_collective": "6", "last_completed_collective": "5"}}}
        torch._C._distributed_c10d._dump_nccl_trace_json = lambda includeCollectives: json.dumps(status).encode()
        item()
    """
    verdict = attempts(SPIN + body, group=True, **SHORT)
    assert (verdict.cause, verdict.rank) == ("hang", None) and "monai-ddp doctor" in verdict.evidence


def test_a_rank_that_left_is_named_though_the_other_spins(attempts):
    body = """
        if rank == 0: dist.all_reduce(torch.ones(1), async_op=True), item()
    """
    verdict = attempts(SPIN + body, group=True, **SHORT)
    assert (verdict.summary, verdict.rank) == ("it left early", 1)
