import os
import shutil
import subprocess
import sys
from collections import namedtuple

import pytest

from monai_ddp_ext.diagnose import versions
from monai_ddp_ext.diagnose.preflight import GIB, MIB, check_disk, check_memory, check_shared_memory

Usage = namedtuple("Usage", "total used free")
CHECK = """
import sys
from pathlib import Path
from monai_ddp_ext.diagnose.preflight import cheap_checks
print(*(f"{found.check} {found.level} {found.message}" for found in cheap_checks(Path("not/yet"), 2)), sep="\\n")
assert not {"torch", "monai", "mlflow", "numpy"} & set(sys.modules)
"""


def checked(env):
    return subprocess.run([sys.executable, "-c", CHECK], env=env, capture_output=True, text=True, check=True).stdout


def test_both_stacks_pass_without_a_large_import(stack_env):
    lines = checked(stack_env)
    assert "versions ok" in lines
    assert ("mlflow 2.22" in lines) == ("older" in stack_env.get("PYTHONPATH", ""))
    assert " error " not in lines


def test_an_old_torch_on_the_path_is_refused_by_name(tmp_path):
    (tmp_path / "torch-1.13.1.dist-info").mkdir()
    (tmp_path / "torch-1.13.1.dist-info" / "METADATA").write_text("Name: torch\nVersion: 1.13.1+cu117\n")
    lines = checked({**os.environ, "PYTHONPATH": str(tmp_path)})
    assert "versions error torch 1.13.1+cu117 is too old. Run: pip install 'torch>=2.4'" in lines


@pytest.mark.parametrize(
    ("installed", "words"),
    [
        ({"torch": "2.6.0a0+ecf3bae.nv25.01", "monai": "0+untagged.1", "mlflow": "3.18.9"}, None),
        ({"mlflow": "3.99.0"}, "newer than any"),
        ({"torch": "2.4.0a0", "monai-weekly": "1.5.dev2508"}, None),
        ({}, None),
        ({"monai": "1.2.0"}, "monai 1.2.0 is not supported"),
        ({"mlflow-skinny": "2.9.0"}, "mlflow-skinny 2.9.0 is not supported"),
        ({"torch": "3.0.0"}, "newer than any"),
        ({"monai": "1.5.0", "monai-weekly": "1.6.dev1"}, "both installed"),
        ({"monailabel": "0.8.5", "pydicom": "3.0.1"}, "pydicom<3"),
    ],
)
def test_what_may_still_work_is_at_most_a_warning(installed, words):
    found = versions.problems(installed)
    assert [(level, words in message) for level, message in found] == ([("warning", True)] if words else [])


def test_torchvision_must_fit_torch():
    ((_, message),) = versions.problems({"torch": "2.6.0", "torchvision": "0.20.1"}, torchvision_needs="2.5.1")
    assert "built for torch 2.5.1" in message


@pytest.mark.parametrize(("free", "level"), [(0, "error"), (GIB, "warning"), (50 * GIB, "ok")])
def test_disk(free, level, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Usage(100 * GIB, 0, free))
    assert check_disk(tmp_path / "not" / "yet").level == level


def test_a_file_in_the_folders_place(tmp_path):
    (tmp_path / "model").touch()
    assert "not a folder" in check_disk(tmp_path / "model" / "run").message


@pytest.mark.parametrize(("total", "advice"), [(64 * MIB, "--shm-size"), (8 * GIB, "Other jobs")])
def test_short_shared_memory(total, advice, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Usage(total, 0, 60 * MIB))
    (found,) = check_shared_memory(2)
    assert found.level == "warning"
    assert advice in found.message


def test_no_shared_memory_folder(tmp_path):
    assert not list(check_shared_memory(2, tmp_path / "absent"))


@pytest.mark.parametrize(
    ("entry", "mount", "limit", "stat"),
    [
        ("0::/slurm/job_7/step_0", "", "memory.max", "anon"),
        ("4:memory:/slurm/job_7/step_0", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_a_jobs_memory_limit_counts_and_its_file_cache_does_not(entry, mount, limit, stat, tmp_path):
    job = tmp_path / "sys/fs/cgroup" / mount / "slurm/job_7"
    for folder in (job / "step_0", tmp_path / "proc/self"):
        folder.mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"5:cpu:/\n{entry}\n")
    (job / "step_0" / limit).write_text("max\n")
    (job / limit).write_text(f"{256 * MIB}\n")
    (job / "memory.stat").write_text(f"{stat} {200 * MIB}\nfile {56 * MIB}\n")
    found = check_memory(2, tmp_path)
    assert found.level == "warning"
    assert "56 MiB of 256 MiB" in found.message
