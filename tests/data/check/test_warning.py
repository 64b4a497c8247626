"""What the check before a training logs."""

import logging

import numpy as np
import pytest

from monai_ddp_ext import notices
from monai_ddp_ext.data.check import check_cases, warn_of_cases
from tests.data.check.making import image, make_cases, mask, save, truncate


@pytest.fixture
def closing(monkeypatch, caplog):
    """The notices for the closing lines."""
    caplog.set_level(logging.INFO, "monai_ddp_ext")
    monkeypatch.setattr(notices, "_senders", [(sent := []).append])
    return sent


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_sound_data_and_an_empty_label_give_no_warning(tmp_path, caplog, closing):
    cases = make_cases(tmp_path, 10)
    save(cases[0]["label"], mask())
    assert [finding.kind for finding in warn_of_cases(cases[:8], cases[8:], {"a": 1, "b": 2})] == ["empty_label"]
    assert "Checking 20 files" in caplog.text and "case_0.nii.gz" in caplog.text
    assert warnings(caplog) == closing == []


def test_each_bad_file_is_named_and_again_in_the_closing_lines(cases, caplog, closing):
    save(cases[0]["label"], mask(1, shape=(9, 9, 9)))
    save(cases[1]["label"], mask(7, 14))
    truncate(cases[2]["image"])
    findings = warn_of_cases(cases)
    assert findings == check_cases(cases) and warnings(caplog) == [*map(str, findings), closing[0]["warning"]]
    assert all(f"case_{n}.nii.gz" in closing[0]["warning"] for n in range(3))


def test_many_findings_are_summed_up(caplog, closing, tmp_path):
    assert len(warn_of_cases([{"image": tmp_path / f"{n}.nii"} for n in range(500)])) == 500
    assert len(warnings(caplog)) == 2 and "495 more" in closing[0]["warning"] and len(closing[0]["warning"]) < 400


def test_validating_on_the_whole_training_set_gets_one_line(cases, caplog, closing):
    warn_of_cases(cases, cases)
    assert len(caplog.records) == 1 and "are the training cases" in caplog.text


@pytest.mark.parametrize("labels", [None, [1]])
def test_regression_targets_get_one_line(cases, caplog, closing, labels):
    for n, case in enumerate(cases):
        save(case["label"], (image(20 + n) / (1 + n)).astype(np.float32))
    warn_of_cases(cases, labels=labels)
    assert len(caplog.records) == 1 and len(warnings(caplog)) == bool(labels)


def test_it_never_raises(caplog, closing):
    assert warn_of_cases(None) == [] and "Training goes on" in caplog.text
