"""What becomes of the workers' messages, on made-up trainings."""

import json
import random
import socket
import time

import pytest

from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.status.advice import advice
from monai_ddp_ext.status.curve import MOST_POINTS, Curve
from monai_ddp_ext.status.files import find_statuses, read_status
from monai_ddp_ext.status.keeper import Keeper
from monai_ddp_ext.status.page import render
from monai_ddp_ext.status.state import TrainingState
from monai_ddp_ext.variables import STATUS

FINISHED = {"status": "finished", "attempts": [{}]}


def kept(folder, *messages, token=None):
    keeper = Keeper(folder, folder)
    keeper.start_attempt(["GPU 3"], {})
    port, own = keeper.variables()[STATUS].split()
    with socket.socket(type=socket.SOCK_DGRAM) as worker:
        for message in ({"kind": "worker", "pid": 0, "local_rank": 0}, *messages):
            worker.sendto(json.dumps({"token": token or own, "rank": 0, **message}).encode(), ("127.0.0.1", int(port)))
    keeper.close(FINISHED)
    return read_status(folder)


def epochs(first, last, lower_is_better=False):
    yield {"kind": "begin", "epochs": 9, "position": first - 1, "is_resumed": first > 1}
    for epoch in range(first, last + 1):
        yield {"kind": "epoch", "epoch": epoch, "step": 0, "length": 2}
        sums = {"steps": 2, "seconds": 1, "for_data": 0.1, "own": [], "gpu_memory": 2**30}
        yield {"kind": "steps", "step": 2, "loss": first, **sums}
        yield {"kind": "score", "name": "hd95", "value": abs(epoch - 2), "lower_is_better": lower_is_better}


def test_a_later_job_goes_on_with_the_curves_and_a_new_training_does_not(tmp_path):
    kept(tmp_path, *epochs(1, 4, lower_is_better=True))
    status = kept(tmp_path, *epochs(4, 5, lower_is_better=True))
    assert status["curves"]["loss"] == [[1, 1], [2, 1], [3, 1], [4, 4], [5, 4]] and status["resumes"] == [3]
    assert status["score"] == {"name": "hd95", "last": 3, "best": 0, "best_epoch": 2}
    status = kept(tmp_path, *epochs(1, 1))
    assert (status["curves"]["loss"], status["resumes"], status["score"]["best"]) == ([[1, 1]], [], 1)


@pytest.mark.parametrize(("seconds_an_epoch", "done", "left"), [(60, 3, 360), (0.001, 3, 1), (60, 9, 0)])
def test_time_is_left_until_the_last_step(seconds_an_epoch, done, left):
    state, now = TrainingState({}), 0
    for message in epochs(1, done):
        now += seconds_an_epoch * (message["kind"] == "epoch")
        state.add(message, now)
    assert state.seconds_left(None) == left


def test_messages_of_another_job_and_broken_ones_change_nothing(tmp_path):
    assert kept(tmp_path, *epochs(1, 2), token="other")["epoch"] == 0
    assert kept(tmp_path, {"kind": "steps"}, *epochs(1, 2))["epoch"] == 2


@pytest.mark.parametrize("name", ["status.json", "progress.html"])
def test_a_users_file_is_left_alone(tmp_path, caplog, name):
    (tmp_path / name).write_text("mine")
    kept(tmp_path)
    assert (tmp_path / name).read_text() == "mine" and caplog.text.count("is a file of your own") == 1


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path, caplog):
    assert kept(tmp_path / "gone", *epochs(1, 2)) is None and caplog.text.count("cannot be kept up to date") == 1


def test_from_another_machine_a_job_is_lost_after_a_minute_of_silence(tmp_path):
    status = kept(tmp_path) | {"status": "running", "supervisor": {"machine": "node7"}}
    for age, expected in ((50, "running"), (70, "lost")):
        (tmp_path / "status.json").write_text(json.dumps(status | {"updated": time.time() - age}))
        assert find_statuses(tmp_path)[0]["status"] == expected
    (tmp_path / "status.json").write_text(json.dumps(status | {"format": 2}))
    with pytest.raises(UsageError, match="newer"):
        read_status(tmp_path)


def test_a_long_curve_keeps_its_size_and_its_shape(tmp_path):
    curve = Curve()
    for step in range(1, 100_001):
        curve.add(step / 100, step / 50)
    points = curve.points()
    assert MOST_POINTS / 3 < len(points) <= MOST_POINTS + 1 and points[0][0] < 10 and points[-1][0] > 990
    assert all(value == pytest.approx(2 * epoch, rel=1e-3) for epoch, value in points)
    assert len(render(kept(tmp_path, *epochs(1, 2)) | {"curves": {"loss": points, "score": points}})) < 30_000


def worker(rank, step=1.0, data=0.05, own=0.4):
    times = {"step_seconds": step, "data_seconds": data, "own_seconds": own}
    return {"rank": rank, "device": f"GPU {rank}", "steps_timed": 40, **times}


def advised(workers=(), seconds=(), scores=(), epochs=20):
    curve = list(enumerate(scores, 1))
    status = {"curves": {"score": curve}, "score": {"name": "dice"}, "epoch": len(curve), "epochs": epochs}
    return dict(advice({**status, "workers": workers}, seconds))


def test_each_advice():
    slow = advised([worker(0, 2), worker(1, 2, data=1.2, own=1.5), worker(2, 2)])
    assert slow.keys() == {"slow_worker"} and "(GPU 1)" in slow["slow_worker"] and "waits for data" in str(slow)
    assert "0.8 s of each step's 1 s" in advised([worker(0, data=0.8), worker(1, data=0.8)])["waiting_for_data"]
    assert "12 s at first" in advised(seconds=[10 + 2 * epoch for epoch in range(9)])["slowing_epochs"]
    assert "0 in all 5 validations" in advised(scores=[0] * 5)["zero_score"]


def test_sound_trainings_get_none():
    draw = random.Random(0).uniform
    for count in range(1, 200):
        workers = [worker(rank, data=draw(0, 0.3), own=draw(0.3, 0.5)) for rank in range(4)]
        assert not advised(workers, [60, *(draw(9, 12) for _ in range(count))], [0, 0, 0, 0, 0.1][:count])
    assert not advised([worker(0, 0.02, 0.015, 0.018), worker(1, 0.02, 0.015, 0.002)], [0.1, 0.1, 0.2, 0.2, 0.4, 0.4])
    assert not advised(seconds=[10] * 6 + [20] * 6, scores=[0] * 20, epochs=1000)  # A layer was unfrozen.
