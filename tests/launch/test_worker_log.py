import pytest

from monai_ddp_ext.launch.worker_log import WorkerLog

OUTPUT = (
    b"[12:00] [INFO] (trainer) - MeanAbsoluteError: 3\nplain\r\nLoading:  50%|##  | 1/2\rLoading: 100%|####| 2/2\n\n"
    b"12:00 - WARNING - no INFO here\n[rank2]:   logger.log(INFO)\nValueError: \xff unfinished"
)
SERIOUS = (
    b"[rank2]: 12:00 - WARNING - no INFO here\n[rank2]:   logger.log(INFO)\n[rank2]: ValueError: \xff unfinished\n"
)


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize(
    ("rank", "is_stderr", "shown"), [(0, False, OUTPUT), (2, False, SERIOUS), (2, True, b"[rank2]: plain\n" + SERIOUS)]
)
def test_all_is_kept_and_of_other_ranks_only_trouble_is_shown(tmp_path, size, rank, is_stderr, shown):
    pass_on = WorkerLog(tmp_path, rank, 0).stream(is_stderr)
    assert b"".join(pass_on(OUTPUT[at : at + size]) for at in range(0, len(OUTPUT) + size, size)) == shown
    assert (tmp_path / f"worker_{rank}.log").read_bytes().endswith(b"attempt 1 ====\n" + OUTPUT)


def test_a_log_that_cannot_be_written_hides_nothing(tmp_path):
    assert WorkerLog(tmp_path / "no" / "folder", 0, 0).stream(True)(b"hello") == b"hello"
