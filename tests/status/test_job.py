"""The command, the advice and the page in a real browser, for a job that runs and then fails."""

import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from monai_ddp_ext.cli import main
from monai_ddp_ext.status.files import read_status
from tests.browser import document, needs_browser
from tests.launch.commands import free_port, running
from tests.launch.conftest import write_script
from tests.waiting import wait_until

SCRIPT = Path(__file__).with_name("script.py")


def status(*words):
    return CliRunner().invoke(main, ["status", *map(str, words)])


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("status") / "spleen & <liver>"
    with running(folder, "--nproc-per-node=2", "--resume=auto", SCRIPT, folder) as run:
        wait_until(lambda: len((read_status(folder) or {}).get("advice", ())) == 2 or run.poll() is not None, 300)
        live = SimpleNamespace(text=status(folder.parent).output, json=json.loads(status(folder, "--json").output))
        (folder.parent / "live.html").write_bytes((folder / "progress.html").read_bytes())
        (folder / "fail").touch()
        return SimpleNamespace(folder=folder, live=live, output=run.ended()[2])


def test_while_it_runs(job):
    assert (job.live.json["status"], job.live.json["epochs"], len(job.live.json["workers"])) == ("running", 50, 2)
    assert 0.4 * 4 * (49 - job.live.json["epoch"]) < job.live.json["seconds_left"] < 4 * 4 * 50
    for pattern in (r"running \(", r"Progress +epoch \d+ of 50, step \d of 4", "Time left +about", "Last checkpoint"):
        assert re.search(pattern, job.live.text), job.live.text


def test_each_advice_comes_once_with_its_figures(job):
    slow, zero = re.findall(r"^Advice: (.*)", job.output, re.MULTILINE)
    assert slow.startswith("Worker 1 (CPU) holds the others up: its own part of a step takes 0.")
    assert zero.startswith("dice has been 0 in all")


def test_after_a_failure_it_gives_the_cause_and_needs_no_torch(job):
    code = "import sys; from monai_ddp_ext.cli import main; main(standalone_mode=False); print(*sys.modules)"
    words = [sys.executable, "-c", code, "status", "--watch", job.folder]
    text = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    assert "Training failed on worker 1: a Python error." in text and "is on fire" in text
    assert not {"torch", "numpy", "pydantic"} & set(text.split())


@needs_browser
def test_a_browser_shows_it_live_and_after_the_failure(job, tmp_path):
    live = document((job.folder.parent / "live.html").as_uri(), tmp_path)
    assert 'http-equiv="refresh"' in live and live.count("<polyline") == 2 and "holds the others up" in live
    assert not re.search(r"\b(src|href)=\"(?!data:)|url\(|@import", live)
    failed = document((job.folder / "progress.html").as_uri(), tmp_path)
    assert "refresh" not in failed and "spleen &amp; &lt;liver&gt;</title>" in failed
    assert "&lt;b&gt;the scanner&lt;/b&gt; is on fire" in failed and "Fix the error" in failed


@needs_browser
def test_a_page_that_is_no_longer_written_says_so(job, tmp_path):
    old = re.sub(r'data-updated="\d+"', 'data-updated="1"', (job.folder.parent / "live.html").read_text("utf-8"))
    (tmp_path / "old.html").write_text(old, "utf-8")
    assert 'data-updated="1" hidden>' in old
    assert 'data-updated="1">' in document((tmp_path / "old.html").as_uri(), tmp_path)


def test_a_job_that_is_killed_outright_is_lost(tmp_path):
    with running(tmp_path, write_script(tmp_path, "import time; time.sleep(600)")) as run:
        wait_until(lambda: read_status(tmp_path))
        assert read_status(tmp_path)["status"] == "running"
        run.kill()
        run.wait()
        assert json.loads(status(tmp_path, "--json").output)["status"] == "lost"
        assert "Its supervisor is gone" in status(tmp_path).output


@pytest.mark.extended
def test_two_nodes_that_share_a_folder_have_one_status(tmp_path):
    flags = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--resume=auto"]
    flags += [f"--state-dir={tmp_path / 'state'}"]
    with (
        running(tmp_path / "0", *flags, "--node-rank=0", SCRIPT, tmp_path) as first,
        running(tmp_path / "1", *flags, "--node-rank=1", SCRIPT, tmp_path) as second,
    ):
        wait_until(lambda: "holds the others up" in str(read_status(tmp_path / "state")), 300)
        (tmp_path / "fail").touch()
        assert (first.wait(120), second.wait(120)) == (1, 1)
    final = read_status(tmp_path / "state")
    assert (final["status"], final["failure"]["rank"]) == ("failed", 1) and final["curves"]["loss"]


def test_a_folder_without_a_training_is_refused(tmp_path):
    (tmp_path / "status.json").write_text('{"status": "mine"}')
    for folder, words in ((tmp_path, "No training has left a status"), (tmp_path / "typo", "is no folder")):
        assert status(folder).exit_code == 2 and words in status(folder).output
