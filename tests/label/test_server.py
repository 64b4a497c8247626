"""Training, failing, stopping and going on, over HTTP."""

import json
import os
import shlex
import subprocess

import psutil
import pytest
import torch
from monailabel.client import MONAILabelClient

from monai_ddp_ext.demo.cases import read
from tests.label.hosting import TinyServer
from tests.waiting import wait_until

pytestmark = pytest.mark.end_to_end

REQUEST = {"max_epochs": 4, "val_split": 0.375}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with TinyServer(tmp_path_factory.mktemp("label"), {"DDP_EXT": " TRUE "}) as running:
        yield running


@pytest.fixture(scope="module")
def left_alone(server):
    stats = server.trained("two", name="alone", **REQUEST)
    return stats, outcome(server, "alone")


def outcome(server, name):
    (run,) = server.runs("two", name)
    files = [torch.load(server.folder("two", name) / file) for file in ("checkpoint_final.pt", "model.pt")]
    return run.status, run.curves, [{key: tensor.tolist() for key, tensor in file.items()} for file in files]


def test_a_training_is_one_run_and_publishes_a_stock_model_file(server, left_alone):
    stats, (status, curves, _) = left_alone
    assert (stats["epoch"], status) == (4, "FINISHED")
    assert [step for step, _ in curves["val_mean_dice"]] == [1, 2, 3, 4]
    assert [step for step, _ in curves["Loss"]] == list(range(1, 13))
    assert stats["best_metric"] == pytest.approx(max(value for _, value in curves["val_mean_dice"]))
    assert "forgotten.weight" in server.runs("two", "alone")[0].tags["ddp.unused"]
    assert sum("forgotten.weight" in line for line in server.output().splitlines()) == 1
    assert "batch size of 1 per worker and 2 in total" in server.output()
    assert "body.0.weight" in torch.load(server.app / "model" / "two.pt")
    assert server.call("GET", "/info/").json()["train_stats"]["two"]["best_metric"] == stats["best_metric"]


@pytest.mark.image_only
def test_killed_twice_it_ends_bit_for_bit_as_one_left_alone(server, left_alone):
    server.plan_fault("SIGKILL", rank=1, phase="train", epoch=2)
    server.plan_fault("SIGKILL", rank=0, phase="validate", epoch=4)
    server.trained("two", name="killed", **REQUEST)
    assert len(server.report("two", "killed")["attempts"]) == 3
    assert outcome(server, "killed") == left_alone[1]


@pytest.mark.slow
@pytest.mark.image_only
def test_stop_leaves_no_process_and_the_next_training_continues(server, left_alone, tmp_path):
    client = MONAILabelClient(server.url, tmpdir=str(tmp_path))
    fault = server.plan_fault("wait", rank=1, phase="train", epoch=3)
    client.train_start("two", {"name": "stopped", **REQUEST})
    wait_until(lambda: not fault.exists(), seconds=400)
    assert client.train_status(check_if_running=True)
    workers = list(server.workers().values())
    assert len(workers) == 2
    assert client.train_stop()["status"] == "STOPPED"
    wait_until(lambda: not server.workers() and all(is_gone(worker) for worker in workers), seconds=400)

    server.trained("two", name="stopped", **REQUEST)
    assert "Resuming after epoch 2 of 4" in server.output()
    assert outcome(server, "stopped") == left_alone[1]
    label, _ = client.infer("two", "icbm_00", {})
    assert os.path.getsize(label) > 0
    assert client.save_label("icbm_00", label, tag="draft")["label"] == "icbm_00"


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
@pytest.mark.extended
def test_a_failure_ends_the_status_with_its_cause_and_keeps_the_served_model(server, left_alone):
    served = (server.app / "model" / "two.pt").read_bytes()
    server.plan_fault("raise", rank=1, phase="train", epoch=1)
    status = server.train("two", {"name": "failed", **REQUEST})
    assert status["status"] == "ERROR"
    last_lines = "\n".join(status["details"][-6:])
    assert "worker 1" in last_lines
    assert "the scanner is on fire" in last_lines
    assert "best_metric" not in json.dumps(status)
    assert (server.app / "model" / "two.pt").read_bytes() == served
    assert [run.status for run in server.runs("two", "failed")] == ["FAILED"]


@pytest.mark.image_only
def test_a_worse_round_is_held_back_until_its_last_line_is_run(server, left_alone, tmp_path):
    def served():
        server.infer("two", "icbm_07", tmp_path / "label.nii.gz")
        return read(tmp_path / "label.nii.gz").tolist(), server.call("GET", "/info/").json()["train_stats"]["two"]

    label, stats = served()
    status = server.train("two", {**REQUEST, "name": "trial", "frozen": True, "max_epochs": 1})
    assert status["status"] == "DONE"
    assert f"against {stats['best_metric']:.4g} for the served version" in status["details"][-2]
    still, shown = served()
    assert (still, shown["best_metric"], shown["epoch"]) == (label, pytest.approx(stats["best_metric"]), 1)

    command = status["details"][-1].removeprefix("To serve it anyway: ")
    subprocess.run(shlex.split(command), check=True, capture_output=True)
    worse, shown = served()
    assert worse != label and shown["best_metric"] < stats["best_metric"] - 0.02
    subprocess.run(["monai-ddp", "models", "restore", server.log.with_name("wrapper"), "two"], check=True)
    assert served()[0] == label


@pytest.mark.slow
def test_fewer_cases_than_workers(server):
    case = {
        "image": str(server.studies / "icbm_01.nii.gz"),
        "label": str(server.studies / "labels/final/icbm_01.nii.gz"),
    }
    stats = server.trained("three", train_ds=[case], val_split=0.2, tracking="None")
    assert stats["epoch"] == 2
    assert "Using 1 worker(s), not 3" in server.output()
    assert (server.app / "model" / "three.pt").exists()


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"gpus": "97"}, "GPU 97 does not exist"),
        ({"train_ds": []}, "no labelled case"),
        ({"val_split": 0.99}, "Lower val_split"),
        ({"train_batch_size": 0}, "train_batch_size cannot be 0"),
        ({"multi_gpu": "flase"}, "Did you mean 'false'?"),
    ],
)
def test_a_bad_request_is_refused_in_the_reply(server, request_, message):
    reply = server.train_sync("two", name="refused", **request_)
    assert reply.status_code == 400
    assert message in reply.json()["detail"]


def test_the_server_shows_a_rounds_progress_and_its_cause(server, left_alone):
    def stats():
        return server.call("GET", "/info/").json()["train_stats"]["two"]

    server.plan_fault("raise", rank=1, phase="train", epoch=3)
    seen, pages = [], []

    def look():
        seen.append(stats())
        pages.append(server.call("GET", "/train/two/progress").text)

    server.train("two", {"name": "shown", **REQUEST, "max_epochs": 5}, look)
    assert "<title>running" in pages[0] and '"refresh"' in pages[0], "and not the round before, which has finished"
    assert (seen[0]["status"], seen[0]["epoch"], seen[0]["total_epochs"]) == ("running", 0, 5)
    assert not any("total_time" in each or each["total_epochs"] != 5 for each in seen)
    assert (stats()["status"], stats()["cause"], stats()["epoch"]) == ("failed", "exception", 2)
    assert "the scanner is on fire" in stats()["error"] and stats()["best_metric"] > 0

    page = server.call("GET", "/train/two/progress").text
    assert all(words in page for words in ("the scanner is on fire", "<td>served</td>", "lowest scores", "icbm_"))
    assert server.call("GET", "/train/nobody/progress").status_code == 404
    assert server.call("POST", "/train/two/progress").status_code == 405


@pytest.mark.extended
def test_a_refused_request_is_shown_in_place_of_the_round_before(server, left_alone):
    assert server.train("two", {**REQUEST, "max_epochs": "<b>many"})["status"] == "ERROR"
    page = server.call("GET", "/train/two/progress").text
    assert "could not be started" in page and "&lt;b&gt;many" in page and '"refresh"' not in page
    stats = server.call("GET", "/info/").json()["train_stats"]["two"]
    assert (stats["status"], stats["epoch"]) == ("failed", 0) and "<b>many" in stats["error"]
