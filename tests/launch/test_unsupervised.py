"""The path that Windows takes, chosen here by a variable. `tests/windows` runs it under Wine."""

import os
import signal
import sys

import pytest

from monai_ddp_ext.variables import SUPERVISION
from tests.bundle.test_run import BOTH, call
from tests.bundle.tissue import copy_bundle
from tests.label.hosting import TinyServer
from tests.label.without_supervision import fail_and_resume
from tests.launch.commands import running
from tests.launch.conftest import write_script
from tests.launch.faults import left_behind
from tests.waiting import wait_until


@pytest.fixture(autouse=True)
def unsupervised(monkeypatch):
    monkeypatch.setenv(SUPERVISION, " Off")


@pytest.mark.extended
def test_a_label_training_is_repaired_explained_and_resumed(tmp_path):
    with TinyServer(tmp_path) as server:
        fail_and_resume(server)


def test_a_bundle_trains_on_one_worker(tmp_path):
    bundle = copy_bundle(tmp_path / "bundle")
    arguments = ["--workers", 2, "--config_file", BOTH, "--epochs", 1]
    code, output = call(bundle, os.environ, "monai-ddp", "bundle", "run", *arguments)
    assert code == 0 and "Training on 1 worker(s)" in output, output
    assert output.count("without supervision") == 1 and (bundle / "models" / "model.pt").exists()


@pytest.mark.parametrize(
    ("body", "summary", "evidence"),
    [
        ("heartbeat('validate'); {}['label']", "a Python error", "KeyError: 'label'"),
        ("import ctypes; ctypes.string_at(0)", "crashed with SIGSEGV", "ctypes.string_at(0)"),
    ],
)
def test_a_failure_is_named_and_not_restarted(tmp_path, body, summary, evidence):
    with running(tmp_path, "--nproc-per-node=2", "--max-restarts=2", write_script(tmp_path, body)) as run:
        code, report, output = run.ended()
    (attempt,) = report["attempts"]
    assert (code, report["summary"], len(attempt["workers"])) == (1, summary, 1)
    assert evidence in report["evidence"] and ("while validating" in output) == ("beat" in body)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_worker_and_its_children_end_with_the_command(tmp_path, number):
    body = "import subprocess; subprocess.Popen(['sleep', '600']); open('started', 'w').close(); time.sleep(600)"
    with running(tmp_path, write_script(tmp_path, body)) as run:
        wait_until((tmp_path / "started").exists)
        run.send_signal(number)
        wait_until(lambda: not left_behind(tmp_path), 20)
        assert number == signal.SIGKILL or run.ended()[1]["status"] == "stopped"


def test_several_nodes_are_refused_and_doctor_says_what_is_missing(tmp_path):
    command = [sys.executable, "-m", "monai_ddp_ext"]
    code, output = call(tmp_path, os.environ, *command, "run", "--nnodes=2", __file__)
    assert code == 2 and "--nnodes=2 cannot be used without supervision" in output
    code, output = call(tmp_path, os.environ, *command, "doctor")
    assert code == 0 and "Training runs on one worker" in output
