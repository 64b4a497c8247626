"""The handler on MONAI 1.5 and MLflow 2.22, where file stores are still in use."""

import subprocess
import sys
from pathlib import Path

import pytest

FILE_STORES = "arguments or logs_what_monais or acknowledgement or full_disk or damaged"


@pytest.mark.parametrize("chosen", [FILE_STORES, pytest.param(f"not ({FILE_STORES})", marks=pytest.mark.extended)])
def test_on_the_older_stack(older_env, tmp_path, chosen):
    tests = Path(__file__).with_name("test_mlflow.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--basetemp={tmp_path}", "-k", chosen, str(tests)]
    done = subprocess.run(command, env=older_env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
