import pytest

from monai_ddp_ext.diagnose.job.frames import Frame
from monai_ddp_ext.diagnose.job.hangs import Snapshot, awaited, judge

C10D = Frame("/env/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py", 9, "barrier")
BACKWARD = Frame("/env/lib/python3.11/site-packages/torch/autograd/graph.py", 8, "_engine_run_backward")


def seen(rank, line, inside=None, quiet=100, busy=False, calls=5, **facts):
    frames = [Frame("/home/train.py", line, "main"), *filter(None, [inside])]
    times = {"without_progress": quiet, "without_work": 0 if busy else quiet, "without_moving": quiet}
    return Snapshot.at(frames, rank=rank, collectives={"0": calls}, **{**times, **facts})


@pytest.mark.parametrize(
    "waiting",
    [seen(0, 1, C10D, busy=True), seen(0, 1, busy=True, calls=6), seen(0, 1, BACKWARD, busy=True, calls=6)],
    ids=["in a collective", "at loss.item()", "in backward"],
)
def test_a_rank_that_spins_on_nccl_does_not_hide_the_idle_one(waiting):
    stall = judge([waiting, seen(1, 42)], 30)
    assert (stall.rank, stall.is_certain) == (1, True)
    assert "Worker 1 stands at /home/train.py:42 in main" in stall.evidence


@pytest.mark.parametrize("timeout", [1, "auto"])
def test_an_awaited_rank_that_works_is_only_mentioned(timeout):
    stall = judge([seen(0, 1, C10D, quiet=9000, step=0.1), seen(1, 2, quiet=9000, busy=True, step=0.1)], timeout)
    assert (stall.rank, stall.is_certain) == (1, False)


@pytest.mark.parametrize(
    "snapshots",
    [
        [seen(0, 1, busy=True), seen(1, 1, busy=True)],
        [seen(0, 1, BACKWARD, busy=True), seen(1, 1, BACKWARD)],
        [seen(0, 1, C10D), seen(1, 1, C10D, without_moving=0.1)],
        [seen(0, 1), seen(1, 2, quiet=3)],
        [seen(0, 1, quiet=40, busy=True, calls=9), seen(1, 2, C10D, quiet=40)],
    ],
    ids=["all cache", "long backward", "just arrived", "one steps", "ahead only by sends to a third"],
)
def test_what_is_no_hang(snapshots):
    assert judge(snapshots, 30) is None


def test_without_a_timeout_only_missed_heartbeats_and_a_stop_end_a_job():
    assert judge([seen(0, 1, quiet=200)], "auto") is None
    assert not judge([seen(0, 1, quiet=9000)], "auto").is_certain
    assert judge([seen(0, 1, quiet=59, step=0.1)], "auto") is None
    assert judge([seen(0, 1, quiet=61, step=0.1)], "auto").is_certain
    assert judge([seen(0, 1, quiet=290, step=30)], "auto") is None
    assert judge([seen(0, 1, busy=True), seen(1, 1, stopped=16)], "auto").rank == 1
    assert judge([seen(0, 1, stopped=9000)], "off") is None


def test_among_ranks_that_all_wait_the_one_behind_or_apart_is_named():
    assert awaited([seen(0, 1, C10D, calls=6), seen(1, 2, C10D)]).rank == 1
    assert awaited([seen(0, 1, C10D), seen(1, 2, C10D), seen(2, 1, C10D)]).rank == 1
    undecided = awaited([seen(0, 1, BACKWARD), seen(1, 2, C10D)])
    assert undecided.rank is None
    assert "train.py:1 " in undecided.evidence
    assert "train.py:2 " in undecided.evidence


def spinning(rank, **facts):
    return seen(rank, 7, **{"busy": True, "on_nccl": True, "step": 0.1, **facts})


def test_collectives_that_do_not_complete_are_a_hang_however_busy_the_ranks():
    stall = judge([spinning(0, unfinished=True), spinning(1, unfinished=True)], "auto")
    assert stall.is_certain and "does not complete" in stall.evidence
    assert judge([spinning(rank, unfinished=True, quiet=30) for rank in range(2)], "auto") is None


@pytest.mark.parametrize("facts", [{"unfinished": None}, {"unfinished": True, "step": None}], ids=str)
def test_without_nccls_status_or_heartbeats_it_ends_before_torch_would_end_it(facts):
    assert judge([spinning(rank, quiet=280, **facts) for rank in range(2)], "auto") is None
    assert judge([spinning(rank, quiet=590, **facts) for rank in range(2)], "auto").is_certain


POOL = Frame("/env/lib/python3.11/threading.py", 9, "wait")


@pytest.mark.parametrize(
    "ranks",
    [
        [{"unfinished": True, "calls": 6}, {"unfinished": False}],
        [{"calls": 6}, {}],
        [{"inside": C10D}, {}],
        [{"unfinished": False}] * 2,
        [{"inside": POOL}] * 2,
        [{"without_moving": 2}] * 2,
        [{"on_nccl": False}] * 2,
    ],
    ids=["one works", "one works, no status", "one in a barrier", "all work", "caching", "all move", "on the CPU"],
)
def test_long_work_on_gpus_stays_allowed(ranks):
    stall = judge([spinning(rank, quiet=9000, **facts) for rank, facts in enumerate(ranks)], "auto")
    assert not (stall and stall.is_certain)
