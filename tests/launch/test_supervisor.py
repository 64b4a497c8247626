"""Whole jobs: restarts, the state folder, and manners inside a host process."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from monai_ddp_ext.devices import Gpu, Inventory, Placement, choose
from monai_ddp_ext.devices.gpus import GIB
from monai_ddp_ext.errors import TrainingFailed, UsageError
from monai_ddp_ext.launch import Job, supervise, supervisor
from tests.launch.conftest import write_script
from tests.launch.faults import left_behind

pytestmark = pytest.mark.end_to_end


def test_a_killed_job_joins_a_new_group_and_finishes(tmp_path, caplog, capfd):
    (tmp_path / "hooks.py").write_text("def prepare():\n    import os; os.environ['PREPARED'] = os.environ['GIVEN']")
    script = write_script(
        tmp_path,
        """
        import torch, torch.distributed as dist
        from monai_ddp_ext.launch import join_group
        assert join_group() == join_group() == torch.device("cpu") and dist.get_backend() == "gloo"
        dist.barrier()
        if (rank, attempt()) == (1, 0): os.kill(os.getpid(), signal.SIGKILL)
        total = torch.ones(1)
        dist.all_reduce(total)
        print(f"sum {total.item()} {os.environ['PREPARED']} {os.environ['MONAI_DDP_STATE_DIR']}")
        dist.destroy_process_group()
        """,
    )
    (tmp_path / "model.pt").write_text("theirs")
    job = Job([str(script)], Placement.cpu(2), tmp_path, max_restarts=2, env={"GIVEN": "yes"}, setup="hooks:prepare")
    environment = dict(os.environ)
    with ThreadPoolExecutor() as pool:
        report = pool.submit(supervise, job).result()

    assert dict(os.environ) == environment
    assert (report.status, report.cause, report.message()) == ("finished", None, "Training finished after 1 restart.")
    saved = json.loads((tmp_path / "report.json").read_text())
    assert saved == report.to_dict()
    assert [(each["cause"], each["rank"]) for each in saved["attempts"]] == [("killed", 1), (None, None)]
    assert "Restart 1 of 2" in caplog.text
    out, err = capfd.readouterr()
    assert out.count(f"sum 2.0 yes {tmp_path}") == 2
    assert set(err.splitlines()) <= {"Worker 0 lost its connection to another worker."}
    names = {path.name for path in tmp_path.iterdir()} - {"__pycache__"}
    assert names == {"hooks.py", "train.py", "model.pt", "report.json", "status.json", "progress.html"}


def open_descriptors():
    """With what each is open on, so that a number that is used again counts as new."""
    found = set()
    for number in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            found.add((number, os.readlink(f"/proc/self/fd/{number}")))
    return found


@pytest.mark.slow
def test_restarts_go_on_until_an_error_that_would_repeat(tmp_path):
    script = write_script(tmp_path, "if attempt() < 8: os._exit(1)\nraise KeyError('label')")
    before = open_descriptors()
    report = supervise(Job([str(script)], Placement.cpu(1), tmp_path, max_restarts=20))
    assert open_descriptors() <= before  # Garbage of earlier tests may be closed meanwhile.
    assert [len(each["workers"]) for each in report.to_dict()["attempts"]] == [1, 0, 0, 0, 0, 1, 1, 1, 1]
    with pytest.raises(TrainingFailed, match="KeyError: 'label'") as failure:
        report.raise_unless_finished()
    assert failure.value.report["cause"] == "exception"


@pytest.mark.slow
def test_a_gpu_that_proves_full_is_left_out(tmp_path, monkeypatch, caplog):
    """The GPUs and their error are made up: this shows the decision, and the masks that the workers get."""
    gpus = tuple(Gpu(index, str(index + 4), total=24 * GIB, free=(23, 5, 23)[index] * GIB) for index in range(3))
    monkeypatch.setattr(supervisor, "inventory", lambda: Inventory(gpus, "4,5,6"))
    body = """
        mask = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        assert len(mask) == int(os.environ["WORLD_SIZE"])
        if mask[int(os.environ["LOCAL_RANK"])] == "5": raise RuntimeError("CUDA out of memory. Tried to allocate 6 GiB")
    """
    report = supervise(Job([str(write_script(tmp_path, body))], choose(supervisor.inventory()), tmp_path, 1))
    first, second = report.to_dict()["attempts"]
    assert (first["cause"], first["device"], second["status"]) == ("gpu_out_of_memory", "GPU 1", "finished")
    assert '5.0 of 24 GiB free without this one. Train on the others with "gpus": "0,2"' in first["remedy"]
    assert "2 workers on GPUs 0, 2" in caplog.text


@pytest.mark.slow
def test_a_host_keeps_its_signal_handlers_and_hears_of_the_signal(tmp_path):
    heard = []

    def handler(number, _):
        heard.append(number)

    previous, on_interrupt = signal.signal(signal.SIGTERM, handler), signal.getsignal(signal.SIGINT)
    script = write_script(tmp_path, f"os.kill({os.getpid()}, signal.SIGTERM); time.sleep(60)")
    try:
        report = supervise(Job([str(script)], Placement.cpu(1), tmp_path, max_restarts=2))
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert signal.getsignal(signal.SIGINT) is on_interrupt
    assert (report.status, len(report.attempts), heard) == ("stopped", 1, [signal.SIGTERM])


def test_a_job_can_be_stopped_before_its_workers_start(tmp_path):
    (tmp_path / "report.json").write_text('{"status": "finished"}')
    job = Job([str(write_script(tmp_path, "time.sleep(60)"))], Placement.cpu(2), tmp_path, max_restarts=2)
    job.stop.set()
    assert supervise(job).status == json.loads((tmp_path / "report.json").read_text())["status"] == "stopped"
    assert not left_behind(tmp_path)


@pytest.mark.extended
def test_a_killed_agent_is_replaced(tmp_path, caplog):
    body = """
        import subprocess
        if attempt() == 0:
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(60)
    """
    report = supervise(Job([str(write_script(tmp_path, body))], Placement.cpu(1), tmp_path, max_restarts=1))
    assert report.status == "finished"
    assert "launches the workers was killed by SIGKILL" in caplog.text
    assert not left_behind(tmp_path)


@pytest.mark.slow
def test_the_report_is_written_on_a_disk_that_the_job_has_filled(tmp_path):
    mount = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size=2m none "{tmp_path}/disk" && "$@"', "sh"]
    (tmp_path / "disk").mkdir()
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("a small file system cannot be mounted here")
    script = write_script(tmp_path, "open('disk/big', 'wb').write(bytes(2**22)) if rank else time.sleep(60)")
    twice = 'for n in 1 2; do "$@"; cp disk/report.json $n.json; done'
    run = [sys.executable, "-m", "monai_ddp_ext", "run", "--nproc-per-node=2", "--state-dir=disk", script]
    subprocess.run([*mount, "sh", "-c", twice, "sh", *run], cwd=tmp_path, capture_output=True)
    filled, refused = (json.loads((tmp_path / f"{n}.json").read_text()) for n in (1, 2))
    assert (filled["cause"], filled["rank"]) == ("disk_full", 1)
    assert (refused["cause"], refused["attempts"][0]["workers"]) == ("disk_full", [])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"argv": []}, "nothing to run"),
        ({"argv": ["missing.py"]}, "missing.py does not exist"),
        ({"hang_timeout": 0}, "hang_timeout cannot be '0'"),
        ({"hang_timeout": float("nan")}, "hang_timeout cannot be 'nan'"),
        ({"max_restarts": -1}, "0 or more"),
        ({"cwd": "/no/such/folder"}, "no such folder"),
        ({"state_dir": __file__}, "state folder cannot be used"),
        ({"stop_signals": ["SIGKILL"]}, "not a signal that can be handled"),
    ],
)
def test_a_job_that_cannot_start_is_refused(settings, words):
    with pytest.raises(UsageError, match=words):
        supervise(Job(**{"argv": [__file__], "placement": Placement.cpu(1), **settings}))


@pytest.mark.slow
def test_a_restart_waits_until_the_gpus_memory_is_free(tmp_path, monkeypatch):
    """The GPU is made up: its driver frees the dead worker's memory at the third look."""
    free = iter([23, 2, 2, 23])

    def inventory():
        gib = next(free)
        (tmp_path / "free").write_text(str(gib))
        return Inventory((Gpu(0, "0", total=24 * GIB, free=gib * GIB),))

    monkeypatch.setattr(supervisor, "inventory", inventory)
    body = "assert open('free').read() == '23'\nif not attempt(): os.kill(os.getpid(), signal.SIGKILL)"
    report = supervise(Job([str(write_script(tmp_path, body))], choose(inventory()), tmp_path, 1, cwd=tmp_path))
    assert report.status == "finished" and not list(free)
