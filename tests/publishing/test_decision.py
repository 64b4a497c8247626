"""The margin, and the stable split."""

import json
from math import inf, nan

import pytest
from monai.data import partition_dataset

from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.publishing.decision import clearly_worse_than
from monai_ddp_ext.publishing.split import SPLIT_FILE, stable_split


@pytest.mark.parametrize(
    ("score", "served", "best", "lower", "than"),
    [
        (0.78, 0.80, None, False, None),
        (0.779, 0.80, None, False, "served"),
        (0.79, 0.80, 0.815, False, "best"),
        (0.80, 0.80, 0.95, False, None),
        (84.0, 85.0, None, False, None),
        (83.0, 85.0, None, False, "served"),
        (5.4, 5.0, None, True, None),
        (5.6, 5.0, None, True, "served"),
        (0.004, 0.003, None, True, "served"),
        (-0.004, -0.003, None, False, "served"),
        (1.0, 5.0, None, True, None),
        (nan, 0.1, None, False, "served"),
        (inf, 5.0, None, True, "served"),
        (0.1, nan, 0.9, False, None),
        (nan, nan, None, False, None),
        (0.1, None, None, False, None),
    ],
)
def test_clearly_worse(score, served, best, lower, than):
    assert clearly_worse_than(score, served, best, lower) == than


def stock(names, share=0.25, folder="/studies"):
    cases = [{"image": f"{folder}/{name}"} for name in names]
    return partition_dataset(cases, ratios=[1 - share, share]) if share else (cases, [])


@pytest.fixture
def validated(tmp_path):
    def split(names, share=0.25, folder="/studies"):
        train, val = stable_split(tmp_path, *stock(names, share, folder))
        assert len(train) + len(val) == len(names)
        return "".join(case["image"].removeprefix(f"{folder}/")[0] for case in val)

    return split


def test_the_stock_split_validates_on_a_case_that_was_trained_on():
    (train, _), (_, val) = stock("abcd"), stock("efghabcd")
    assert any(case in train for case in val)


def test_the_first_round_is_stocks_and_new_cases_keep_up_the_share(tmp_path, validated):
    assert stable_split(tmp_path, *stock("abcd")) == tuple(stock("abcd"))
    assert validated("efghabcd") == "hd"
    assert validated("abcdefghi") == "dh"
    assert validated("abcdefghijkl") == "dhl"


def test_cases_vanish_and_come_back_and_the_folder_moves(validated):
    assert validated("abcdefgh") == "gh"
    assert validated("hbcdefij") == "hj"
    assert validated("jihgfedcba", folder="D:\\other disk") == "jhg"


def test_val_split_changes(validated):
    assert validated("abcd", 0) == ""
    assert validated("abcd") == "d"
    assert validated("abcde", 0) == ""
    assert validated("abcdefg", 0.9) == "dfg"
    assert validated("abcdefgh", 0.1) == "dfg"


def test_no_side_is_left_empty(validated):
    assert validated("abcdefgh") == "gh"
    assert validated("abcd") == "d"
    assert validated("dgh") == "h"


def test_files_of_one_name_in_a_folder_each(validated):
    assert validated([f"{name}/ct.nii" for name in "abcd"]) == "d"
    assert validated([f"{name}/ct.nii" for name in "dcbae"], folder="/moved") == "d"


def test_the_same_request_gets_the_same_split_of_cases_cut_from_one_image(tmp_path):
    for _ in range(2):
        assert stable_split(tmp_path, *stock("aaaabbbb")) == tuple(stock("aaaabbbb"))


def test_a_damaged_record_is_set_aside_and_a_newer_one_refused(tmp_path, validated):
    (tmp_path / SPLIT_FILE).write_text('{"format": 1, "cas')
    assert validated("abcd") == "d" and list(tmp_path.glob("*.damaged-*"))
    (tmp_path / SPLIT_FILE).write_text(json.dumps({"format": 2}))
    with pytest.raises(UsageError, match="newer monai-ddp-ext"):
        validated("abcd")
