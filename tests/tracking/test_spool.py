import json
import shutil
import subprocess
import sys

import pytest

from monai_ddp_ext.tracking.writer.spool import Batch, Header, Point, Spool, find_spools

HEADER = Header("sqlite:///x.db", "experiment", "run", "token", 1)


def batch(step):
    return Batch([Point("loss", float("inf"), 1, step)])


def test_a_spool_has_one_owner_and_the_next_finds_what_was_not_delivered(tmp_path):
    first = Spool(HEADER, [tmp_path])
    for step in range(3):
        first.add(batch(step))
    first.save()
    first.drop(1)
    assert Spool.take_over(first.folder) is None
    first.release()
    second = Spool.take_over(first.folder)
    assert second.head(10) == (2, Batch(batch(1).points + batch(2).points))
    assert second.head(1) == (1, batch(1))


def test_it_waits_in_memory_and_then_takes_the_first_home_that_works(tmp_path):
    homes = [tmp_path / "a", tmp_path / "b"]
    for home in homes:
        home.touch()
    spool = Spool(HEADER, homes)
    spool.add(batch(1))
    with pytest.raises(OSError):
        spool.save()
    assert spool.head(10) == (1, batch(1))
    homes[1].unlink()
    spool.save()
    assert find_spools(homes) == [(spool.folder, HEADER)]
    assert spool.folder.parent == homes[1]


def test_a_newer_format_is_named_and_kept(tmp_path, caplog):
    spool = Spool(HEADER, [tmp_path / "ours"])
    spool.save()
    newer = shutil.copytree(spool.folder, tmp_path / "newer" / "spool") / "run.json"
    newer.write_text(json.dumps({"format": 2}))
    assert find_spools([tmp_path / "newer"]) == []
    assert "format 2" in caplog.text
    assert newer.exists()


def test_closing_a_job_with_no_runs_imports_no_mlflow(tmp_path):
    code = (
        "import sys; from monai_ddp_ext.tracking.writer.closing import close_runs; close_runs(sys.argv[1], 'FAILED'); "
        "sys.exit('mlflow' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == 0
