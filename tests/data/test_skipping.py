"""`cases=skip` and `cases=stop` in supervised jobs, and the rule for when the pipeline is at fault."""

import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from monai_ddp_ext.data import skipping
from monai_ddp_ext.devices import Placement
from monai_ddp_ext.diagnose.job.bad_cases import BadCase
from monai_ddp_ext.diagnose.job.records import Ending, Outcome, WorkerRecord
from monai_ddp_ext.diagnose.job.root_cause import Verdict
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.launch import Job
from monai_ddp_ext.training.skipped import BadCases
from monai_ddp_ext.variables import SKIPPED
from tests.data.studies import damage, write_cases

SCRIPT = Path(__file__).with_name("script.py")


@pytest.fixture
def cases(tmp_path):
    written = write_cases(tmp_path, 10)
    (tmp_path / "cases.json").write_text(json.dumps(written))
    return written


def run(folder, *flags, arguments=()):
    command = [sys.executable, "-m", "monai_ddp_ext", "run", "--state-dir", folder / "state", *flags]
    done = subprocess.run([*command, SCRIPT, folder, *arguments], capture_output=True, text=True)
    return json.loads((folder / "state" / "report.json").read_text()), done.stderr


def seen(folder, workers):
    return [json.loads((folder / f"seen_{rank}.json").read_text()) for rank in range(workers)]


def test_a_bad_case_is_left_out_and_comes_back(cases, tmp_path):
    damage(cases[3], "label 7")
    report, output = run(tmp_path, "--cases", " Skip", "--nproc-per-node", "2")
    assert report["skipped"] == [{"file": cases[3]["label"], "reason": "label value 7, but the network has 3 classes"}]
    assert [(attempt["cause"], attempt["rank"]) for attempt in report["attempts"]] == [
        ("label_out_of_range", 1),
        (None, None),
    ], output
    first, second = seen(tmp_path, 2)
    assert len(first) == len(second) and {*first, *second} == {case["image"] for case in cases} - {cases[3]["image"]}

    def left_out():
        return BadCases("skip", tmp_path / "state", [str(SCRIPT)]).variables()[SKIPPED]

    assert left_out() == skipping.case_key(cases[3].values())
    write_cases(tmp_path, 4)
    assert left_out() == ""


@pytest.mark.extended
def test_a_broken_pipeline_stops_the_job_at_once(cases, tmp_path):
    report, output = run(tmp_path, "--cases", "skip", arguments=["4"])
    assert (report["cause"], report["skipped"], len(report["attempts"])) == ("shape_mismatch", [], 1)
    assert "10 cases" in output and "not at single files" in output


@pytest.mark.extended
def test_stop_names_the_case_and_the_way_to_skip_it(cases, tmp_path):
    damage(cases[3], "truncated")
    report, output = run(tmp_path, "--nproc-per-node", "2")
    assert (report["status"], report["cause"], report["case"]) == ("failed", "bad_case", cases[3]["image"])
    closing = "\n".join(output.splitlines()[-6:])
    assert f"Case {cases[3]['image']}: LoadImaged cannot read the file" in closing and "--cases skip" in closing
    assert run(tmp_path, "--cases", "off")[0]["case"] is None


@pytest.mark.extended
def test_a_loop_whose_weights_turn_nan_is_warned_at_once_and_in_the_closing_lines(cases, tmp_path):
    damage(cases[3], "nan")
    report, output = run(tmp_path, "--nproc-per-node", "2")
    assert report["status"] == "finished"
    assert output.count("The weights of Conv3d are NaN after 2 forward passes") == 2
    assert f"Warning: The NaN probably came from case {cases[3]['image']}" in output.splitlines()[-2]


def after(policy, *bad, seen=10, has_begun=True):
    """The verdict and the restart, after an attempt in which these cases failed."""
    found = [BadCase("bad_case", case["image"], "it is broken", tuple(case.values())) for case in bad]
    record = WorkerRecord(
        0, notices=[{"bad_case": asdict(case), "cases_seen": seen, "has_begun": has_begun} for case in found]
    )
    job = Job([str(SCRIPT)], Placement.cpu(1))
    return policy.after(Verdict.of("exception", 0, "Error"), Outcome([record], [Ending("failed")]), job)


def test_more_than_one_case_and_more_than_a_fifth_is_the_pipelines_fault(cases, tmp_path):
    policy = BadCases("skip", tmp_path, [])
    assert after(policy, cases[0])[1] and after(policy, cases[1])[1]
    verdict, job = after(policy, cases[2])
    assert job is None and "At least 3 of 10 cases fail." in verdict.evidence
    assert policy.skipped() == [] and BadCases("skip", tmp_path, []).variables()[SKIPPED] == ""
    assert after(BadCases("skip", None, []), cases[0], seen=2)[1]
    assert after(BadCases("skip", None, []), cases[0], seen=1)[1] is None


def test_before_the_first_batch_the_share_is_left_to_the_worker(cases, monkeypatch):
    _, restart = after(BadCases("skip", None, []), *cases[:2], seen=4, has_begun=False)
    monkeypatch.setenv(SKIPPED, restart.job.env[SKIPPED])
    for name, empty in (("_listed", {}), ("_left_out", set())):
        monkeypatch.setattr(skipping, name, empty)
    skipping.without_skipped(cases[:4])
    with pytest.raises(UsageError, match="2 of 4 cases fail"):
        skipping.check_share()
    skipping.without_skipped(cases[4:])
    skipping.check_share()


def test_a_case_that_fails_although_it_was_left_out_ends_the_job(cases):
    policy = BadCases("skip", None, [])
    assert after(policy, cases[0])[1]
    verdict, job = after(policy, cases[0])
    assert job is None and "cannot be left out" in verdict.remedy


def test_a_changed_pipeline_or_a_damaged_list_tries_every_case_again(cases, tmp_path):
    (source := tmp_path / "train.py").write_text("classes = 3")
    after(BadCases("skip", tmp_path, [str(source)]), cases[0])
    assert BadCases("skip", tmp_path, [str(source)]).variables()[SKIPPED]
    assert BadCases("stop", tmp_path, [str(source)]).variables() == {}
    source.write_text("classes = 8")
    assert not BadCases("skip", tmp_path, [str(source)]).variables()[SKIPPED]
    (tmp_path / "skipped.json").write_text('{"format": 1, "cas')
    assert not BadCases("skip", tmp_path, [str(source)]).variables()[SKIPPED]


def test_a_list_is_never_emptied_and_lists_of_bare_files_are_kept_whole(cases, monkeypatch):
    monkeypatch.setattr(skipping, "_listed", {})
    monkeypatch.setattr(skipping, "_left_out", set())
    monkeypatch.setenv(SKIPPED, " ".join(skipping.case_key(case.values()) for case in cases[:2]))
    with pytest.raises(UsageError, match="All 2 cases"):
        skipping.without_skipped(cases[:2])
    assert skipping.without_skipped(cases) == cases[2:]
    assert skipping.without_skipped(cases[:2]) == []  # a worker's shard of that list
    images = [case["image"] for case in cases]
    assert skipping.without_skipped(images) is images
