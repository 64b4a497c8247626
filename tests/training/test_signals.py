"""A stop loses no step, a kill only those since the last save, and the training ends as one left alone."""

import os
import random
import signal
import sys
import time
from functools import partial

import psutil
import pytest
from monai import data

from monai_ddp_ext import collectives
from tests.handlers.ranks import on_ranks
from tests.training.steps import CASES, Crash, Toy

pytestmark = [pytest.mark.end_to_end, pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")]

FORMS = ["as_trainer", "as_loop"]
KINDS = {
    "plain": {},
    "cache and thread": {"dataset": partial(data.CacheDataset, progress=False), "loader": data.ThreadDataLoader},
    "persistent workers": {"loading": {"num_workers": 2, "persistent_workers": True}},
}


@pytest.fixture(autouse=True)
def ctrl_c_is_heard():
    """A shell's background job ignores it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def run(folder, form, workers=1, **settings):
    logs = on_ranks(workers, lambda: Toy(folder, **settings).run(form), seconds=60)
    assert not any(isinstance(log, Exception) for log in logs), logs
    return logs


def signal_at(step, number=signal.SIGTERM, rank=0):
    def send(now):
        if now == step and collectives.rank() == rank:
            os.kill(os.getpid(), number)

    return send


def crash_at(step):
    def crash(now):
        if now == step:
            raise Crash

    return crash


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("kind", "workers"), [("plain", 2), ("cache and thread", 1), ("persistent workers", 1)])
def test_stopped_at_random_steps_it_ends_as_one_left_alone(tmp_path, form, kind, workers):
    alone = run(tmp_path / "alone", form, workers, **KINDS[kind])
    draw = random.Random(f"{form} {kind}")
    first, second, crash = sorted(draw.sample(range(1, len(alone[0].steps)), 3))
    job = partial(run, tmp_path / "stopped", form, workers, **KINDS[kind])
    one = job(on_step=signal_at(first, rank=workers - 1))
    two = job(on_step=signal_at(second, signal.SIGUSR1))
    assert [log.ending for log in one + two] == ["SystemExit(143)"] * workers + ["SystemExit(138)"] * workers
    assert first - 1 <= two[0].steps[0] - 1 <= first == one[0].steps[-1] == one[-1].steps[-1]
    job(on_step=crash_at(crash), every=1e-9)
    last = job()
    assert last[0].steps[0] >= second and last[0].ending is None
    for resumed, whole in zip(last, alone, strict=True):
        assert resumed.weights == whole.weights
        assert resumed.scores == whole.scores[-len(resumed.scores) :]


def test_the_running_metrics_and_the_position_are_kept_and_skipping_loads_nothing(tmp_path):
    (alone,) = run(tmp_path / "alone", "as_trainer")
    run(tmp_path, "as_trainer", on_step=signal_at(9))
    (resumed,) = run(tmp_path, "as_trainer")
    assert resumed.loaded == resumed.cases == alone.cases[2 * 9 :]
    assert resumed.scores == alone.scores[1:]


def test_a_smart_cache_goes_on_with_the_cases_that_it_held(tmp_path):
    dataset = partial(data.SmartCacheDataset, replace_rate=0.5, cache_num=6, progress=False)
    (alone,) = run(tmp_path / "alone", "as_trainer", dataset=dataset)
    run(tmp_path, "as_trainer", dataset=dataset, on_step=signal_at(4))
    (resumed,) = run(tmp_path, "as_trainer", dataset=dataset)
    assert (resumed.cases, resumed.weights) == (alone.cases[2 * 4 :], alone.weights)


@pytest.mark.parametrize(("before", "after", "step"), [(2, 1, 1), (1, 2, 3)])
def test_on_other_workers_the_rest_of_the_epoch_sees_each_remaining_case(tmp_path, caplog, before, after, step):
    def job():
        toy = Toy(tmp_path)
        toy.on_validation = lambda _: vars(toy.log).setdefault("in_first_epoch", list(toy.log.cases))
        return toy.run("as_trainer"), caplog.text

    seen = {case for log in run(tmp_path, "as_trainer", before, on_step=signal_at(step)) for case in log.cases}
    logs, texts = zip(*on_ranks(after, job), strict=True)
    rest = {case for log in logs for case in log.in_first_epoch}
    assert len(seen | rest) == CASES and len(logs[0].in_first_epoch) < CASES // after + (after > 1)
    assert "not exact" in texts[0] and "the cases that it had not seen" in texts[0]


@pytest.mark.parametrize("form", FORMS)
def test_a_signal_to_every_process_loses_no_step(tmp_path, form):
    def as_a_scheduler_does(step):
        if step == 2:
            me = psutil.Process()
            everyone = " ".join(str(each.pid) for each in (*me.children(), me))
            os.system(f"kill -TERM {everyone}")  # From another process than the loader workers' parent.

    (stopped,) = run(tmp_path, form, loading={"num_workers": 2}, on_step=as_a_scheduler_does)
    assert (stopped.ending, stopped.steps) == ("SystemExit(143)", [1, 2])
    assert run(tmp_path, form)[0].steps[0] == 3


@pytest.mark.parametrize("form", FORMS)
def test_a_stop_does_not_wait_for_a_validation_and_repeats_one_step(tmp_path, form):
    def for_ever(_):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(600)

    (alone,) = run(tmp_path / "alone", form)
    (stopped,) = run(tmp_path, form, on_validation=for_ever)
    (resumed,) = run(tmp_path, form)
    assert (stopped.ending, stopped.steps[-1], resumed.steps[0]) == ("SystemExit(143)", 6, 6)
    assert (resumed.weights, resumed.scores) == (alone.weights, alone.scores)


def test_a_scripts_own_handler_is_called_and_its_exit_waits_for_the_save(tmp_path):
    def job():
        heard = []
        signal.signal(signal.SIGTERM, lambda *_: heard.append(1) or sys.exit(0))
        own = signal.getsignal(signal.SIGTERM)
        log = Toy(tmp_path, on_step=signal_at(2)).run("as_trainer")
        return heard, log.ending, signal.getsignal(signal.SIGTERM) is own

    assert on_ranks(1, job) == [([1], "SystemExit(143)", True)]
    assert run(tmp_path, "as_trainer")[0].steps[0] == 3


def test_a_script_whose_handler_terminates_the_trainer_goes_on_after_it(tmp_path):
    def job():
        toy = Toy(tmp_path, on_step=signal_at(2))
        signal.signal(signal.SIGTERM, lambda *_: toy.trainer.terminate())
        return toy.run("as_trainer").ending

    assert on_ranks(1, job) == [None]
    assert run(tmp_path, "as_trainer")[0].steps[0] == 3


def test_a_first_ctrl_c_saves_and_a_second_ends_at_once(tmp_path):
    def twice(step):
        signal_at(4, signal.SIGINT)(step)
        time.sleep(0.25 * (step == 4))  # Two presses within 0.2 s count as one.
        signal_at(4, signal.SIGINT)(step)

    (first,) = run(tmp_path, "as_loop", on_step=signal_at(2, signal.SIGINT))
    (second,) = run(tmp_path, "as_loop", on_step=twice)
    assert (first.ending, second.ending) == ("KeyboardInterrupt()",) * 2
    assert second.steps[0] == run(tmp_path, "as_loop")[0].steps[0] == 3


@pytest.mark.parametrize(("every", "first_step"), [("epoch", 7), ("auto", 7), (1e-9, 8)])
def test_how_much_a_crash_loses(tmp_path, every, first_step):
    def crash(step):
        time.sleep(0.02)  # An accumulating step is saved only once it is overdue.
        crash_at(8)(step)

    run(tmp_path, "as_trainer", every=every, on_step=crash)
    assert run(tmp_path, "as_trainer")[0].steps[0] == first_step
    assert len(list((tmp_path / "resume").glob("*.pt"))) == 2
