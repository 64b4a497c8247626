import json
import os
import pty
import re
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner

from monai_ddp_ext import devices
from monai_ddp_ext.cli import main
from monai_ddp_ext.compat.installed import version
from monai_ddp_ext.devices import Gpu, Inventory
from monai_ddp_ext.training import run
from tests.launch.commands import running
from tests.launch.conftest import write_script

pytestmark = pytest.mark.end_to_end

RUN = [sys.executable, "-m", "monai_ddp_ext", "run"]


@pytest.fixture
def job_of(monkeypatch):
    """The job that a command line asks for on a machine with four GPUs, or the refusal."""

    def refuse(job, *_):
        raise LookupError(job)

    def parse(*arguments, gpus=4):
        found = Inventory(tuple(Gpu(index, str(index)) for index in range(gpus)))
        monkeypatch.setattr(devices, "inventory", lambda: found)
        result = CliRunner().invoke(main, ["run", *arguments])
        if isinstance(result.exception, LookupError):
            return result.exception.args[0]
        assert result.exit_code == 2, result.exception
        return result.output

    monkeypatch.setattr(run, "supervise", refuse)
    return parse


@pytest.mark.parametrize(
    ("flags", "placed"),
    [
        ([], "1 worker on GPU 0"),
        (["--nproc_per_node=2"], "2 workers on GPUs 0, 1"),
        (["--nproc", " GPU "], "4 workers on GPUs 0, 1, 2, 3"),
        (["--gpus", "3, 2"], "2 workers on GPUs 3, 2"),
        (["--gpus=2,3", "--nproc-per-node=1"], "1 worker on GPU 2"),
        (["--gpus=cpu", "--nproc-per-node=6"], "6 workers on the CPU"),
    ],
)
def test_workers_and_gpus(job_of, flags, placed):
    assert str(job_of(*flags, __file__).placement) == placed


def test_what_follows_the_script_is_the_scripts(job_of, monkeypatch):
    monkeypatch.setenv("PET_RDZV_ID", "from a variable")
    monkeypatch.setenv("PET_NPROC_PER_NODE", "3")
    theirs = ["--local-rank=0", "--help", "--nnodes", "9", "--", "-m"]
    job = job_of(
        "--nnode", "2", "--node_rank=1", "-t", "3", "--standalone", "--hang-timeout", "OFF", "-m", "a.b", *theirs
    )
    assert job.argv == ["-m", "a.b", *theirs]
    assert job.torchrun == ["--nnodes=2", "--node-rank=1", "--rdzv-id=from a variable", "--standalone", "--tee=3"]
    assert (job.hang_timeout, job.max_restarts, job.placement.workers) == ("off", 0, 3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.py"], "missing.py does not exist"),
        (["--no-python", "no-such-program"], "not a program"),
        (["--no-python", "-m", "sh"], "exclude each other"),
        (["--nproc-per-node=5", __file__], "5 workers need 5 GPUs"),
        (["--nproc-per-node=two", __file__], "--nproc-per-node cannot be 'two'"),
        (["--nproc-per-node=0", __file__], "cannot be '0'"),
        (["--gpus=7", __file__], "GPU 7 does not exist"),
        (["--hang-timeout=-1", __file__], "a number of seconds"),
        (["--max-restarts=many", __file__], "a whole number"),
        (["--hang-timout=3", __file__], "--hang-timeout"),
        (["--mode=unused", __file__], "Did you mean 'find_unused'"),
        (["--resume=yes", __file__], "Use auto or never"),
        (["--resume= Auto", __file__], "Add --state-dir"),
        (["--mode=auto", "--no-python", "sh"], "--mode acts inside the script's Python"),
        (["--requeue", "--resume=never", __file__], "would start anew"),
    ],
)
def test_a_wrong_call_gets_one_clear_message(job_of, arguments, words):
    assert words in job_of(*arguments)


def test_our_flags_spoil_none_of_torchruns_short_forms(job_of):
    job = job_of("--re=3", "--mod", "a.b")
    assert (job.argv, job.torchrun, job.instrument) == (["-m", "a.b"], ["--redirects=3"], None)


def test_a_worker_per_gpu_needs_a_gpu(job_of):
    assert "no GPU can be seen" in job_of("--nproc-per-node=gpu", __file__, gpus=0)


def test_workers_get_torchruns_variables(tmp_path):
    script = tmp_path / "show.py"
    script.write_text("import json, os\nif os.environ['RANK'] == '1': print(json.dumps(dict(os.environ)))")
    env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"} | {"TMPDIR": str(tmp_path)}
    flags = ["--nproc-per-node=2", "--max-restarts=3", "--role=trainer", script]
    ours = subprocess.run([*RUN, *flags], env=env, capture_output=True, check=True)
    assert list(tmp_path.iterdir()) == [script]
    theirs = subprocess.run([sys.executable, "-m", "torch.distributed.run", *flags], env=env, capture_output=True)

    ours, theirs = json.loads(ours.stdout), json.loads(theirs.stdout)
    by_job = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"}
    assert by_job <= ours.keys()
    assert {name for name in theirs if ours.get(name) != theirs[name]} <= by_job | {"TORCHELASTIC_SIGNALS_TO_HANDLE"}


def test_a_failure_ends_with_its_cause_and_the_logs_are_kept(tmp_path):
    script = write_script(
        tmp_path, "print('hello'); heartbeat('validate')\nif rank: raise KeyError('label')\ntime.sleep(60)"
    )
    with running(tmp_path, "--nproc-per-node=2", "--tee=3", "--log-dir=logs", "--json", script) as run:
        code, report, output = run.ended()
    *lines, as_json = output.splitlines()
    assert (code, json.loads(as_json)) == (1, report)
    assert lines[-5:-3] == ["Training failed on worker 1 (CPU) while validating: a Python error.", "KeyError: 'label'"]
    assert lines[-1] == f"Full report: {tmp_path}/report.json"
    assert {"[default1]:hello", "[default1]:KeyError: 'label'"} <= set(lines)
    assert "monai_ddp_ext/launch" not in output
    (log,) = tmp_path.glob("logs/*/attempt_0/1/stderr.log")
    assert log.read_text().endswith("KeyError: 'label'\n")
    assert [worker["state"] for worker in report["attempts"][0]["workers"]] == ["ended_by_supervisor", "failed"]


def test_two_jobs_run_at_once(tmp_path):
    body = f"""
        open(f"{tmp_path}/{{os.environ['MASTER_PORT']}}.port", "w").close()
        while sum(name.endswith(".port") for name in os.listdir("{tmp_path}")) < 2: time.sleep(0.05)
        dist.barrier()
    """
    script = write_script(tmp_path, body, group=True)
    with running(tmp_path / "a", script) as first, running(tmp_path / "b", script) as second:
        assert [first.ended()[0], second.ended()[0]] == [0, 0]


def test_auto_ddp_trains_under_torchs_debug_mode(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_DISTRIBUTED_DEBUG", "DETAIL")
    body = """
        from monai_ddp_ext import AutoDDP
        model = AutoDDP(torch.nn.Linear(1, 1))
        for step in range(3):
            model.zero_grad()
            model(torch.tensor([rank + 1.0])).backward()
            assert model.module.weight.grad.item() == 1.5
    """
    with running(tmp_path, "--nproc-per-node=2", write_script(tmp_path, body, group=True)) as run:
        code, _, output = run.ended()
    assert code == 0 and "process group is switched off" not in output, output


@pytest.mark.skipif(version("torch") < (2, 10), reason="these flags came with torch 2.10")
def test_the_flags_of_newer_torch(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", "<${rank}>")
    script = write_script(tmp_path, "print('loss', os.environ['LOCAL_RANK'], sys.argv[1]); print('other')")
    flags = ["--nproc-per-node=2", "--tee=1", "--log-dir=logs", "--duplicate-stdout-filters=loss"]
    with running(tmp_path, *flags, "--virtual-local-rank", script, "${local_rank}") as run:
        code, _, output = run.ended()
    assert code == 0 and "<1>other" in output, output
    (copy,) = tmp_path.glob("logs/*/attempt_0/filtered_stdout.log")
    assert sorted(copy.read_text().splitlines()) == ["<0>loss 0 0", "<1>loss 0 1"]


def test_elastics_file_timer_kills_a_worker_that_overruns(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_ENABLE_FILE_TIMER", "1")
    body = """
        from torch.distributed.elastic import timer
        timer.configure(timer.FileTimerClient(os.environ["TORCHELASTIC_TIMER_FILE"]))
        with timer.expires(after=0.1): time.sleep(60)
    """
    with running(tmp_path, write_script(tmp_path, body)) as run:
        assert run.ended()[1]["cause"] == "killed"  # Older torch kills the agent with it.


def test_a_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [f"--master-port={taken.getsockname()[1]}", "--max-restarts=2"]
        with running(tmp_path, *flags, write_script(tmp_path, "")) as run:
            code, report, output = run.ended()
    assert (code, report["cause"], report["rank"]) == (1, "port_in_use", None)
    assert "Traceback" not in output


def test_a_value_that_torchrun_refuses_is_a_wrong_call(tmp_path):
    done = subprocess.run([*RUN, "--nnodes=3:2", __file__], capture_output=True, text=True)
    assert done.returncode == 2
    assert re.search(r"torchrun's flags are not right.*min_nodes", done.stderr.splitlines()[-1])


@pytest.mark.extended
def test_workers_write_to_a_terminal_if_we_do(tmp_path):
    screen, terminal = pty.openpty()
    subprocess.run([*RUN, write_script(tmp_path, "print(os.isatty(2), file=sys.stderr)")], stderr=terminal, check=True)
    os.close(terminal)
    assert os.read(screen, 4096).endswith(b"True\r\n")
    os.close(screen)
