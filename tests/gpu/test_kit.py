"""The kit's own machinery, which needs no GPU. `make gpu-rehearsal` runs its checks."""

import getpass
import json
import platform
import socket
import subprocess
import sys
import time
import zipfile

import psutil
import pytest

from tests.gpu import wheels
from tests.gpu.__main__ import keep, run_checks
from tests.gpu.checks import Check
from tests.gpu.jobs import Failed, Job, environment, sharing
from tests.gpu.table import Row, passed, table

GPUS = [{"name": "H100", "gib": 80, "uuid": uuid} for uuid in ("aaaa", "bbbb", "cccc")]
FINISHED = {"status": "finished", "cause": None, "rank": None, "evidence": None}
HANG = """
import subprocess, time
print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
time.sleep(600)
"""
# A made-up driver with one GPU, behind the real `pynvml`.
PLACE = """
import json, types, pynvml
from monai_ddp_ext.devices import choose, inventory

def unsupported(_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

pynvml.nvmlInit = pynvml.nvmlShutdown = lambda: None
pynvml.nvmlDeviceGetHandleByUUID = {"GPU-aaaa": "GPU-aaaa"}.__getitem__
pynvml.nvmlDeviceGetUUID = pynvml.nvmlDeviceGetName = str
pynvml.nvmlDeviceGetMemoryInfo = lambda _: types.SimpleNamespace(total=2**36, free=2**36)
pynvml.nvmlDeviceGetComputeMode = pynvml.nvmlDeviceGetMigMode = unsupported
placement = choose(inventory(), gpus="1,0", workers=2)
print(json.dumps([placement.environment(rank) for rank in range(2)]))
"""
BIND = """
import json, os
from monai_ddp_ext.devices.ranks import device_index
print(json.dumps([device_index(os.environ, 1), os.environ["CUDA_VISIBLE_DEVICES"], os.environ["NCCL_HOSTID"]]))
"""


def machine(gpus):
    return {"gpus": GPUS[:gpus], "driver": "580", "versions": {"torch": "2.11.0"}}


def printed(code, env):
    return json.loads(subprocess.run([sys.executable, "-c", code], env=env, stdout=subprocess.PIPE, check=True).stdout)


def test_a_hang_costs_one_row_keeps_its_log_and_leaves_no_process(tmp_path):
    def hang(job):
        (job.folder / "hang.py").write_text(HANG)
        job.python("hang")

    checks = [Check("hang", hang, 1.5), Check("typo", lambda job: job.typo, 9), Check("next", lambda job: "fine", 9)]
    rows = run_checks(checks, tmp_path, environment(tmp_path), machine(0), time.monotonic() + 60)
    assert [row.result for row in rows] == ["FAILED", "FAILED", "ok"] and rows[0].figures == "ran out of time"
    pid = int((tmp_path / "hang" / "output.log").read_text())
    left = [each for each in psutil.process_iter(["status"]) if each.pid == pid]
    assert all(each.info["status"] == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(left, timeout=1)[1])
    keep("table", tmp_path, ["hang", "typo"], tmp_path / "out")
    assert f"hang/output.log\n{pid}" in (tmp_path / "out" / "failures.log").read_text()


def test_a_check_for_which_no_time_is_left_does_not_pass(tmp_path):
    rows = run_checks([Check("late", lambda job: "fine", 9)], tmp_path, {}, machine(1), time.monotonic())
    assert [row.result for row in rows] == ["NOT RUN"] and not passed(rows)


def test_two_workers_get_the_one_gpu_as_different_hosts(tmp_path):
    env = sharing({**environment(tmp_path), "CUDA_VISIBLE_DEVICES": "3"}, GPUS[0])
    first, second = (
        printed(BIND, {**env, **given, "RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank, given in enumerate(printed(PLACE, env))
    )
    assert first[:2] == second[:2] == [0, "GPU-aaaa"] and first[2] != second[2]


@pytest.mark.parametrize(
    ("gpus", "uuids", "backend", "error"),
    [
        (1, ["aaaa", "aaaa"], "nccl", None),
        (3, ["bbbb", "aaaa"], "nccl", None),
        (1, ["aaaa", "aaaa"], "gloo", "used gloo"),
        (1, [None, None], "nccl", "not on the device"),
        (2, ["aaaa", "bbbb"], "nccl", "not on the device"),
    ],
)
def test_a_job_passes_only_on_nccl_and_the_right_gpus(tmp_path, gpus, uuids, backend, error):
    results = [{"uuid": uuid, "backend": backend} for uuid in uuids]
    for rank, result in enumerate(results):
        (tmp_path / f"rank{rank}.json").write_text(json.dumps(result))
    job = Job(tmp_path, {}, 0, machine(gpus))
    if error:
        with pytest.raises(Failed, match=error):
            job.results(FINISHED)
    else:
        assert job.results(FINISHED) == results


def test_the_table_names_nobody_and_says_what_it_ran_on(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "node7.clinic.example")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    rows = [Row("graphs", "FAILED", 3, "ada on node7 (10.1.2.3) |\nat /home/ada/project/train.py:4")]
    text = table(machine(3), rows, 9)
    assert "USER on HOST (ADDRESS) / at train.py:4 |" in text
    assert "3 x H100 (80 GiB)" in text and "aaaa" not in text and "REHEARSAL" not in text
    assert "REHEARSAL" in table(machine(0), rows, 9)


def test_too_large_a_kit_is_refused(tmp_path):
    source, wheel = tmp_path / "source.py", tmp_path / "large.whl"
    source.write_text("1")
    with wheel.open("wb") as file:
        file.truncate(wheels.MAX_BYTES)
    assert "55.0 MB in 1 wheels" in wheels.check_size([], [wheel])
    with pytest.raises(SystemExit, match=r"exceed 55 MB.*large\.whl"):
        wheels.check_size([source], [wheel])


def test_wheels_are_unpacked_only_for_their_own_python(tmp_path):
    with pytest.raises(SystemExit, match="make gpu-wheels"):
        wheels.unpack(tmp_path, tmp_path / "site")
    with zipfile.ZipFile(tmp_path / "one.whl", "w") as wheel:
        wheel.writestr("one.py", "")
    (tmp_path / "target.json").write_text(json.dumps(["2.7", platform.machine()]))
    with pytest.raises(SystemExit, match=r"are for Python 2\.7"):
        wheels.unpack(tmp_path, tmp_path / "site")
    (tmp_path / "target.json").write_text(json.dumps(["{}.{}".format(*sys.version_info), platform.machine()]))
    wheels.unpack(tmp_path, tmp_path / "site")
    assert (tmp_path / "site" / "one.py").exists()
