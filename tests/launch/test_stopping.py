"""However a job is stopped, it does not restart and leaves no process."""

import os
import signal
import time
from contextlib import contextmanager

import psutil
import pytest

from tests.launch.commands import running
from tests.launch.conftest import write_script
from tests.launch.faults import left_behind
from tests.waiting import wait_until

FAMILY = """
    import subprocess
    def say_goodbye(*_):
        open(f"goodbye_{rank}", "w").close()
        sys.exit()
    signal.signal(signal.SIGTERM, say_goodbye if rank == 0 else signal.SIG_IGN)
    # The shell reports, so that its own child exists before a test lists the processes.
    shell = f"trap '' TERM INT; sleep 600 & : > started_{attempt()}_{rank}; wait"
    subprocess.Popen(["sh", "-c", shell], start_new_session=sys.argv[1] == "daemons")
    time.sleep(600)
"""


@contextmanager
def family(folder, kind="daemons", timeout=0.5):
    flags = ["--nproc-per-node=2", "--max-restarts=3", f"--shutdown-timeout={timeout}"]
    with running(folder, *flags, write_script(folder, FAMILY), kind) as run:
        wait_until(lambda: len(list(folder.glob("started_*"))) == 2)
        yield run
    assert len(list(folder.glob("started_*"))) == 2


def test_sigterm_is_passed_on_and_then_enforced(tmp_path):
    with family(tmp_path, timeout=2) as run:
        run.terminate()
        code, report, output = run.ended()
    assert (code, report["status"], len(report["attempts"])) == (1, "stopped", 1)
    assert "Training was stopped. The job received SIGTERM." in output
    assert (tmp_path / "goodbye_0").exists()


def test_ctrl_c_prints_no_traceback(tmp_path):
    with family(tmp_path) as run:
        os.killpg(run.pid, signal.SIGINT)
        _, report, output = run.ended()
    assert report["status"] == "stopped"
    assert "Traceback" not in output


@pytest.mark.extended
def test_a_scheduler_that_signals_the_workers_first(tmp_path):
    with family(tmp_path) as run:
        for process in [*reversed(run.children(recursive=True)), run]:
            if process.name().startswith("python"):
                process.send_signal(signal.SIGHUP)
        assert run.ended()[1]["status"] == "stopped"


def test_nothing_outlives_a_killed_supervisor(tmp_path):
    with family(tmp_path) as run:
        run.kill()
        wait_until(lambda: not left_behind(tmp_path), 10)


def test_nothing_outlives_a_killed_supervisor_and_agent_even_if_stopped(tmp_path):
    with family(tmp_path, "children") as run:
        (agent,) = run.children()
        for process in (run, *run.children(recursive=True)):
            process.suspend()
        agent.kill()
        run.kill()
        wait_until(lambda: not left_behind(tmp_path), 10)


def test_monai_labels_stop_finds_every_process_that_it_listed(tmp_path):
    """It kills the descendants one by one and the parent last, and raises if one has gone meanwhile."""
    with family(tmp_path) as run:
        agent, *others = run.children(recursive=True)
        agent.kill()
        time.sleep(0.2)  # Stop is slow, and nothing may happen meanwhile.
        assert all(process.status() != psutil.STATUS_ZOMBIE for process in others)
        for process in (*reversed(others), run):
            process.kill()
        wait_until(lambda: not left_behind(tmp_path), 10)


@pytest.mark.extended
def test_a_second_ctrl_c_ends_the_wait(tmp_path):
    body = "signal.signal(2, lambda *_: open('heard', 'w')); open('started', 'w'); time.sleep(600)"
    script = write_script(tmp_path, body)
    with running(tmp_path, "--shutdown-timeout=600", script) as run:
        wait_until((tmp_path / "started").exists)
        run.send_signal(signal.SIGINT)
        wait_until((tmp_path / "heard").exists)
        time.sleep(0.3)  # Two presses within 0.2 s count as one.
        run.send_signal(signal.SIGINT)
        assert run.ended()[1]["status"] == "stopped"
