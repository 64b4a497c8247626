import html
import io
import json
import random
import tracemalloc

import pytest

from monai_ddp_ext.diagnose.causes import CAUSES
from monai_ddp_ext.diagnose.logs.explain import explain
from tests.diagnose import make_logs, written_logs
from tests.diagnose.everyday_expected import EXPECTED
from tests.diagnose.written_logs import OOM, caught, steps, torchrun, traceback

LOGS = {name: (log, cause, {rank}) for name, (log, cause, rank) in written_logs.LOGS.items()} | {
    fault: (make_logs.stored(fault).read_text(), cause, ranks) for fault, _, cause, ranks in make_logs.JOBS
}


def explained(log):
    return explain(io.StringIO(log, newline="\n"))


def each_line(template):
    return lambda log: "".join(template.format(line) + "\n" for line in log.splitlines())


FORMS = {
    "as printed": str,
    "CRLF": lambda log: log.replace("\n", "\r\n"),
    "CR": lambda log: log.replace("\n", "\r"),
    "UTF-16": lambda log: log.encode("utf-16-le").decode("utf-8", "replace"),
    "double spaced": each_line("{}\n"),
    "Jenkins": each_line("[2025-03-02T10:00:00.123Z] {}"),
    "GitHub": each_line("gpu tests\tRun training\t2025-03-02T10:00:00.1234567Z {}"),
    "compose": each_line("label-1  | {}"),
    "colour": each_line("\x1b[0;31m{}\x1b[0m"),
    "colour that lost its escapes": each_line("[1;31m{}[0m"),
    "Markdown quote": lambda log: each_line("> {}")(log).replace('"', "\u201d").replace("'", "\u2019"),
    "Markdown fence": lambda log: f"**Describe the bug**\nIt stops:\n```\n{log}\n```\nAny idea?\n",
    "no indentation": lambda log: "\n".join(line.strip() for line in log.splitlines()),
    "HTML": html.escape,
    "repr": lambda log: f"stderr={log.encode()!r}",
    "JSON string": lambda log: json.dumps({"output": log}),
    "Docker JSON": lambda log: "\n".join(
        json.dumps({"log": line, "stream": "stderr"}) for line in log.splitlines(True)
    ),
    "GET /train": lambda log: json.dumps({"id": "7", "details": log.splitlines(), "end_ts": "10:00"}),
    "GET /train, indented": lambda log: json.dumps({"id": "7", "details": log.splitlines()}, indent=2),
    "Python client": lambda log: str({"id": "7", "details": log.splitlines()}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_log_in_every_form(form):
    found = {name: explained(FORMS[form](log)) for name, (log, _, _) in LOGS.items()}
    wrong = {
        name: (found[name].cause, found[name].rank, found[name].evidence[:80])
        for name, (_, cause, ranks) in LOGS.items()
        if found[name].cause != cause or found[name].rank not in ranks
    }
    assert not wrong


def test_the_logs_cover_every_cause():
    everyday = {cause for cause, *_ in EXPECTED.values()}
    assert {cause for _, cause, _ in LOGS.values()} | everyday == {*CAUSES, None}


@pytest.mark.parametrize("job", make_logs.JOBS, ids=lambda job: job[0])
@pytest.mark.extended
def test_failures_caused_now(job):
    fault, launcher, cause, ranks = job
    found = explained(make_logs.run(fault, launcher))
    assert found.cause == cause
    assert found.rank in ranks


@pytest.mark.parametrize(
    ("name", "evidence"),
    [
        ("bug", "KeyError: 'label'"),
        ("transform", "FileNotFoundError"),
        ("sigkill", "SIGKILL"),
        ("no batch because the loader's thread died", "KeyError"),
    ],
)
def test_evidence_is_the_innermost_error_and_its_line(name, evidence):
    found = explained(LOGS[name][0])
    assert found.evidence.startswith(evidence)
    assert found.evidence[-20:] in LOGS[name][0].split("\n")[found.line - 1]


def test_the_remedy_does_not_repeat_what_the_user_has_tried():
    assert "cannot help" in explained(LOGS["unused although looked for"][0]).remedy
    assert "cannot help" not in explained(LOGS["unused under spawn"][0]).remedy


@pytest.mark.parametrize(
    ("name", "said", "unsaid"),
    [
        ("first collective", "NCCL_P2P_DISABLE=1", "same number of steps"),
        ("watchdog", "same number of steps", "NCCL_P2P_DISABLE"),
        ("cuDNN alone", "most likely sound. First rule out full GPU memory", "reported a fault"),
        ("only the late report", "the GPU is sound", "driver"),
        ("assertion about something else", "input_val >= zero", "label"),
        ("no kernel image", "build of torch", "NCCL"),
        ("that warning, then cuDNN", "has sm_120", "Xid"),
        ("only a dead worker", "only says that a background worker died", "Fix the error"),
        ("pin-memory thread, and peers time out", "ulimit", "timeout"),
        ("validation on one rank", "inside ValidationHandler", "raise the timeout"),
        ("lone_handler", "the handler share_loss", "raise the timeout"),
    ],
)
def test_the_advice_points_the_right_way(name, said, unsaid):
    message = explained(LOGS[name][0]).message()
    assert said in message
    assert unsaid not in message


def test_sruns_label_is_the_rank_of_a_task_that_is_one_worker():
    assert explained(written_logs.labelled(traceback("KeyError: 1"), 2)).rank == 2


def test_a_later_groups_first_collective_is_no_sign_of_peer_to_peer():
    assert "P2P" not in explained(steps() + LOGS["first collective"][0]).remedy


@pytest.mark.parametrize(
    "routine", ["Epoch: 1, Iter: {} -- MeanAbsoluteError: 0.5\n", "step {0}\n[ERROR] OSError: no display at {0}\n"]
)
def test_an_error_amid_lines_that_look_alarming(routine):
    before = "".join(map(routine.format, range(6000)))
    found = explained(before + traceback(OOM) + torchrun(1) + "val_MeanAbsoluteError: 0.5\n" * 9000)
    assert (found.cause, found.rank, found.line) == ("gpu_out_of_memory", 1, before.count("\n") + 6)


def test_an_earlier_failure_is_noted_after_a_clean_run():
    assert "no gradient" in explained(LOGS["failed, then finished"][0]).notes[0]


def test_a_paste_that_lost_its_line_ends():
    found = explained(" ".join(written_logs.spawn(2, OOM).split()))
    assert (found.cause, found.rank) == ("gpu_out_of_memory", 2)


def test_ranks_mixed_at_random_keep_their_own_errors():
    chance = random.Random(0)
    for _ in range(30):
        culprit = chance.randrange(4)
        left = [traceback(OOM if rank == culprit else written_logs.PEER, rank).splitlines(True) for rank in range(4)]
        log = ""
        while left := [lines for lines in left if lines]:
            log += chance.choice(left).pop(0).rstrip(chance.choice(["", "", "\n"]))
        found = explained(log + "\n" + torchrun(chance.randrange(4)))
        assert (found.cause, found.rank) == ("gpu_out_of_memory", culprit), log


def test_a_log_cut_anywhere_gives_its_cause_or_admits_less():
    chance = random.Random(1)
    for name in ("unused", "ram", "sigkill", "empty_metric", "disk", "stall"):
        log, cause, _ = LOGS[name]
        for _ in range(15):
            lines = log.splitlines(True)
            at = chance.randrange(len(lines))
            for part in (lines[:at], lines[at:]):
                assert explained("".join(part)).cause in (cause, "unknown"), (name, at)


@pytest.mark.parametrize("before", [0, 233, 240, 3000])
@pytest.mark.parametrize("form", ["as printed", "repr", "CR"])
def test_an_error_is_found_wherever_it_is_in_a_long_log(before, form):
    log = caught("ValueError: early") + steps(before + 20) + traceback(OOM) + torchrun(1) + "GET /info 200\n" * 20_000
    found = explained(FORMS[form](log))
    assert (found.cause, found.rank) == ("gpu_out_of_memory", 1)


@pytest.mark.parametrize(
    "filler", [steps(100), "x" * 10_000, "\r 40%|####| 4/10" * 500, caught("KeyError: 1") + steps(80)]
)
def test_memory_does_not_grow_with_the_log(filler, tmp_path):
    path = tmp_path / "log"
    path.write_text(filler * (4_000_000 // len(filler)) + "\n" + traceback(OOM))
    tracemalloc.start()
    with path.open(newline="\n") as log:
        found = explain(log)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.cause == "gpu_out_of_memory"
    assert peak < 2_000_000


def test_noise_is_unknown():
    assert explained(random.Random(2).randbytes(200_000).decode("utf-8", "replace")).cause == "unknown"
