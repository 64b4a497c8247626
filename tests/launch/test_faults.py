import pytest

from tests.launch import faults


@pytest.mark.parametrize("round_", list(faults.rounds(seed=1, count=5)), ids=lambda each: f"{each.fault}-{each.moment}")
def test_a_fault_is_named_and_leaves_no_process(round_, tmp_path):
    wrong, _ = faults.play(round_, tmp_path)
    assert not wrong
