"""Real workers fail in different ways, and the verdict names the rank, the error and whether to try again."""

import pytest

SECONDARY = 'RuntimeError("[../gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:4242")'
WATCHDOG = (
    "terminate called after throwing an instance of 'c10::DistBackendError'\n"
    "  what():  [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE) ran for "
    "600041 milliseconds before timing out.\n" + "frame #0: c10::Error::Error() + 0x96 (libc10.so)\n" * 60
)
CUDA_ABORT = "terminate called after throwing an instance of 'c10::Error'\n  what():  CUDA error: an illegal memory access was encountered\n"  # noqa: E501


def on_rank_1(statements):
    body = "\n    ".join(statements.split("\n"))
    return f"if rank == 1:\n    {body}\ntime.sleep(60)"


@pytest.mark.parametrize(
    ("failure", "cause", "words", "transient"),
    [
        ("raise ValueError('bad [red]label')", "exception", "ValueError: bad [red]label", False),
        ("raise ValueError('\\udc80 \\u00e9' + 'x' * 10**6)", "exception", "\u00e9xxx", False),
        ("class E(Exception):\n    __str__ = None\nraise E", "exception", "E\nat ", False),
        ("def f(): f()\nf()", "exception", "RecursionError", False),
        ("import no_such_module", "missing_package", "No module named 'no_such_module'", False),
        ("files = [open(__file__) for _ in range(10**7)]", "open_files", "Too many open files", False),
        ("raise OSError(116, 'Stale file handle')", "exception", "Stale file handle", True),
        ("raise ConnectionResetError(104, 'Connection reset by peer')", "exception", "ConnectionResetError", True),
        ("raise RuntimeError('applying transform') from KeyError('label')", "exception", "KeyError: 'label'", False),
        ("raise RuntimeError('x') from RuntimeError('CUDA out of memory.')", "gpu_out_of_memory", "CUDA out", False),
        ("try: {}[1]\nexcept KeyError: raise TypeError('the second')", "exception", "TypeError: the second", False),
        ("try: 1 / 0\nexcept Exception: sys.exit(1)", "exception", "ZeroDivisionError", False),
        ("sys.exit('no data in /data')", "exception", "no data in /data", False),
        ("import argparse; argparse.ArgumentParser().parse_args(['--lr'])", "exception", "arguments: --lr", False),
        ("open('/dev/full', 'wb', buffering=0).write(b'x')", "disk_full", "No space left", False),
        ("bytearray(2**50)", "host_out_of_memory", "MemoryError", False),
        ("os._exit(7)", "unknown", "exited with code 7", True),
        ("os.kill(os.getpid(), signal.SIGKILL)", "killed", "SIGKILL", True),
        ("os.kill(os.getpid(), signal.SIGTERM)", "killed", "SIGTERM", False),
        ("os.kill(os.getpid(), signal.SIGINT)", "killed", "SIGINT", False),
        ("os.kill(os.getpid(), signal.SIGBUS)", "shared_memory", "SIGBUS", True),
        ("import ctypes\nctypes.string_at(0)", "killed", "`ctypes.string_at(0)`", True),
        (f"os.write(2, {CUDA_ABORT.encode()}); os.abort()", "gpu_fault", "illegal memory access", True),
    ],
)
def test_the_failure_of_one_rank(attempts, failure, cause, words, transient):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))\n"
    verdict = attempts(limit + on_rank_1(failure))
    assert (verdict.cause, verdict.rank, verdict.transient) == (cause, 1, transient)
    assert words in verdict.evidence
    assert len(verdict.evidence) < 1000


def test_an_earlier_secondary_failure_is_not_blamed(attempts):
    verdict = attempts(f"""
        import atexit
        if rank == 0:
            atexit.register(lambda: open("peer_failed", "w").close())
            raise {SECONDARY}
        while not os.path.exists("peer_failed"): time.sleep(0.01)
        time.sleep(0.5)  # slow to fail, so the agent must wait for it
        raise ValueError("the real one")
    """)
    assert (verdict.rank, verdict.evidence.splitlines()[0]) == (1, "ValueError: the real one")


def test_of_two_real_errors_the_first_counts(attempts):
    verdict = attempts("""
        import atexit, psutil
        def outlive_the_other():
            (other,) = [each for each in psutil.Process().parent().children() if each.pid != os.getpid()]
            open("failed", "w").close()
            other.wait(60)
        if rank == 1:
            while not os.path.exists("running"): time.sleep(0.01)
            atexit.register(outlive_the_other)
            raise ValueError("first")
        open("running", "w").close()
        while not os.path.exists("failed"): time.sleep(0.01)
        os.abort()
    """)
    assert (verdict.rank, verdict.cause) == (1, "exception")


def test_an_nccl_timeout_names_the_rank_that_was_waited_for(attempts):
    verdict = attempts(f"""
        if rank == 1:
            open("asleep", "w").close()
            time.sleep(61)
        while not os.path.exists("asleep"): time.sleep(0.01)
        os.write(2, {WATCHDOG.encode()})
        os.abort()
    """)
    assert (verdict.cause, verdict.rank) == ("hang", 1)
    assert "Worker 1 stands at" in verdict.evidence
    assert "Watchdog caught" in verdict.evidence


def test_a_worker_that_ignores_sigterm_is_killed(attempts):
    verdict = attempts("""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if rank == 0:
            open("deaf", "w").close()
            time.sleep(60)
        while not os.path.exists("deaf"): time.sleep(0.01)
        raise ValueError
    """)
    assert verdict.rank == 1
    assert attempts.outcome.records[0].exit_code == -9


def test_an_error_in_a_loader_behind_a_finally_that_closes_the_group(attempts):
    verdict = attempts(
        """
        class Cases(list):
            def __getitem__(self, index):
                try:
                    return [0.0][index * rank]
                except IndexError as error:
                    raise RuntimeError("applying transform") from error
        try:
            for batch in torch.utils.data.DataLoader(Cases([0, 1]), num_workers=1):
                dist.all_reduce(batch.clone())
        finally:
            dist.destroy_process_group()
            time.sleep(0.3 * rank)
        """,
        group=True,
    )
    assert (verdict.cause, verdict.rank) == ("exception", 1)
    assert verdict.evidence.startswith("IndexError: list index out of range\n")
    assert "`return [0.0][index * rank]`" in verdict.evidence


def test_a_rank_that_leaves_early_is_blamed_and_not_those_that_miss_it(attempts):
    verdict = attempts("for _ in range(3 - rank): dist.all_reduce(torch.ones(1))", group=True)
    assert (verdict.rank, verdict.summary) == (1, "it left early")
    assert attempts.outcome.records[0].error.is_secondary


def test_a_crash_among_many_threads_shows_the_line_that_crashed(attempts):
    body = """
        import ctypes, threading
        def crash(): ctypes.string_at(0)
        for _ in range(90): threading.Thread(target=threading.Event().wait, daemon=True).start()
        threading.Thread(target=crash).start()
        time.sleep(60)
    """
    verdict = attempts(body, workers=1)
    assert verdict.summary == "crashed with SIGSEGV" and "def crash(): ctypes.string_at(0)" in verdict.evidence
