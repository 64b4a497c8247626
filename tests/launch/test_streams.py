"""A job whose standard streams are closed, or are not being read."""

import json
import os
import select
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from monai_ddp_ext.variables import SUPERVISION
from tests.launch.conftest import write_script
from tests.launch.faults import left_behind
from tests.waiting import wait_until

extended = pytest.mark.extended
both_ways = pytest.mark.parametrize("supervision", [pytest.param("on", marks=extended), "off"])
RUN = [sys.executable, "-m", "monai_ddp_ext", "run"]
LINES = 4000

# A thread that only sleeps tells when the main thread has stood in `print` for so long.
FLOOD = f"""
import threading
stream, printed = getattr(sys, sys.argv[1]), 0
def tell_when_blocked():
    seen = None
    while seen != printed:
        seen = printed
        time.sleep(float(sys.argv[2]))
    open(f"blocked_{{rank}}", "w").close()
threading.Thread(target=tell_when_blocked, daemon=True).start()
for printed in range({LINES}): stream.write(f"line {{rank}} {{printed}} {{'x' * 90}}\\n")
"""
AFTER_CLOSING = """
print("first")
while not os.path.exists("closed"): time.sleep(0.05)
for _ in range(2000): print("x" * 99), print("x" * 99, file=sys.stderr)
"""


@contextmanager
def started(folder, command, supervision="on", **streams):
    env = {**os.environ, SUPERVISION: supervision}
    with subprocess.Popen(list(map(str, command)), cwd=folder, env=env, **streams) as job:
        try:
            yield job
        finally:
            job.kill()
    wait_until(lambda: not left_behind(folder), 20)


def run(folder, body, *flags, arguments=()):
    return [*RUN, f"--state-dir={folder}", *flags, write_script(folder, body), *arguments]


def attempts_in(folder):
    return [each["status"] for each in json.loads((folder / "report.json").read_text())["attempts"]]


@pytest.mark.parametrize("stream", ["stdout", pytest.param("stderr", marks=extended)])
def test_a_reader_that_pauses_is_no_hang_and_misses_no_line(tmp_path, stream):
    command = run(tmp_path, FLOOD, "--nproc-per-node=2", "--hang-timeout=1", arguments=[stream, 2.5])
    with started(tmp_path, command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        wait_until(lambda: (tmp_path / "blocked_0").exists() or (tmp_path / "report.json").exists())
        lines = job.communicate(timeout=120)[0].splitlines()
    assert (job.returncode, attempts_in(tmp_path)) == (0, ["finished"])
    for rank in range(2):
        own = [line for line in lines if line.startswith(f"line {rank} ")]
        assert own == [f"line {rank} {number} {'x' * 90}" for number in range(LINES)]


@extended
def test_a_terminal_after_ctrl_s_is_no_hang_and_a_real_one_is_found_after_ctrl_q(tmp_path):
    ours, terminal = os.openpty()
    os.write(ours, b"\x13")
    body = f"{FLOOD}assert os.isatty(1)\nopen('printed', 'w').close()\ntime.sleep(600)"
    command = run(tmp_path, body, "--hang-timeout=1", arguments=["stdout", 2.5])
    with started(tmp_path, command, stdout=terminal, stderr=subprocess.PIPE, text=True) as job:
        wait_until(lambda: (tmp_path / "blocked_0").exists() or job.poll() is not None)
        os.write(ours, b"\x11")
        while job.poll() is None:
            if select.select([ours], [], [], 0.1)[0]:
                os.read(ours, 2**16)
        assert job.stderr.read().count("The job's output has not been read for") == 1
    os.close(ours), os.close(terminal)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (tmp_path / "printed").exists() and report["cause"] == "hang" and "sleep(600)" in report["evidence"]


@extended
@pytest.mark.parametrize("supervision", ["on", "off"])
def test_a_job_that_is_not_being_read_can_be_stopped_and_its_worker_ends_in_order(tmp_path, supervision):
    body = f"signal.signal(signal.SIGTERM, lambda *_: None)\n{FLOOD}open('saved', 'w').close()"
    command = run(tmp_path, body, "--shutdown-timeout=100", "--json", arguments=["stdout", 0.5])
    with started(tmp_path, command, supervision, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as job:
        wait_until((tmp_path / "blocked_0").exists)
        job.terminate()
        assert job.wait(60) == 1
    assert attempts_in(tmp_path) == ["stopped"] and (tmp_path / "saved").exists()


@extended
def test_a_supervisor_that_cannot_write_its_own_line_can_be_stopped(tmp_path):
    read_end, write_end = os.pipe()
    body = "while not os.path.exists('full'): open('started', 'w').close(); time.sleep(0.05)\nos._exit(3)"
    with started(tmp_path, run(tmp_path, body, "--max-restarts=1"), stderr=write_end) as job:
        wait_until((tmp_path / "started").exists)
        while select.select([], [write_end], [], 0)[1]:
            os.write(write_end, bytes(select.PIPE_BUF))
        (tmp_path / "full").touch()
        wait_until(lambda: "pipe_w" in Path(f"/proc/{job.pid}/wchan").read_text())
        job.terminate()
        assert job.wait(60) == 1
    os.close(read_end), os.close(write_end)
    assert attempts_in(tmp_path) == ["failed", "stopped"]


def close_after_first_line(job, folder):
    while job.stdout.readline() not in (b"first\n", b""):
        pass
    job.stdout.close()
    (folder / "closed").touch()
    return job.wait(120)


@extended
def test_a_closed_pipe_ends_a_plain_script_and_here_costs_one_line_and_no_restart(tmp_path):
    plain = [sys.executable, "-uc", f"import os, sys, time\n{AFTER_CLOSING}"]
    with started(tmp_path, plain, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        assert close_after_first_line(job, tmp_path) != 0 and b"BrokenPipeError" in job.stderr.read()
    (tmp_path / "closed").unlink()

    command = run(tmp_path, AFTER_CLOSING, "--max-restarts=2", "--json")
    with (tmp_path / "errors").open("w") as log, started(tmp_path, command, stdout=subprocess.PIPE, stderr=log) as job:
        assert close_after_first_line(job, tmp_path) == 0
    assert attempts_in(tmp_path) == ["finished"]
    assert (tmp_path / "errors").read_text().count("Standard output was closed (Broken pipe). The job goes on") == 1


@both_ways
def test_one_closed_pipe_for_both_streams_leaves_the_exit_code_right(tmp_path, supervision):
    command = run(tmp_path, AFTER_CLOSING, "--max-restarts=2")
    with started(tmp_path, command, supervision, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as job:
        assert close_after_first_line(job, tmp_path) == 0
    assert attempts_in(tmp_path) == ["finished"]


@extended
def test_a_job_that_ignores_sighup_outlives_its_terminal(tmp_path):
    ours, terminal = os.openpty()
    command = run(tmp_path, AFTER_CLOSING, "--max-restarts=2")
    with started(tmp_path, command, stdout=terminal, stderr=terminal, start_new_session=True) as job:
        os.close(terminal)
        seen = b""
        while b"first" not in seen:
            seen += os.read(ours, 2**16)
        os.close(ours)
        (tmp_path / "closed").touch()
        assert job.wait(120) == 0
    assert attempts_in(tmp_path) == ["finished"]


PRINTS = "print('out'); print('err', file=sys.stderr); assert sys.stdin.read() == ''"


def closing(redirections, command):
    return ["sh", "-c", f'exec "$@" {redirections}', "sh", *command]


@both_ways
@pytest.mark.parametrize("closed", ["<&- >&- 2>&-", *(pytest.param(n, marks=extended) for n in ("<&-", ">&-", "2>&-"))])
def test_closed_streams_do_not_break_a_job(tmp_path, closed, supervision):
    command = closing(closed, run(tmp_path, PRINTS, "--json"))
    with started(tmp_path, command, supervision, stdin=subprocess.DEVNULL) as job:
        assert job.wait(120) == 0
    assert attempts_in(tmp_path) == ["finished"]


@both_ways
def test_a_host_without_streams_can_supervise_and_gets_no_output_in_its_own_file(tmp_path, supervision):
    host = f"""
own = [open("own", "w") for _ in range(3)]
from monai_ddp_ext.devices import Placement
from monai_ddp_ext.launch import Job, supervise
supervise(Job([{str(write_script(tmp_path, PRINTS))!r}], Placement.cpu(1), {str(tmp_path)!r}))
"""
    with started(tmp_path, closing("<&- >&- 2>&-", [sys.executable, "-c", host]), supervision) as job:
        assert job.wait(120) == 0
    assert attempts_in(tmp_path) == ["finished"] and (tmp_path / "own").read_text() == ""
