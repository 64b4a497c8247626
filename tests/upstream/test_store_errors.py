"""MLflow names no file when a store is damaged, so we recognise the damage by MLflow's private reader functions."""

import subprocess
import sys

SCRIPT = r"""
import os, sys, traceback
from pathlib import Path
os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
from mlflow import MlflowClient
from monai_ddp_ext.diagnose.causes import classify

DAMAGE = [
    ("{run}/metrics/loss", b""), ("{run}/metrics/loss", b"1700"), ("{run}/metrics/loss", b"1700 0.5 50.0\n"),
    ("{run}/metrics/loss", b"1700 1e 3\n"), ("{run}/metrics/loss", b"\xff\xfe"), ("{run}/params/rate", b"\xff"),
    ("{run}/meta.yaml", b"\0\0\0"), ("{run}/meta.yaml", b"status: 'a"), ("{run}/meta.yaml", b"status: 1\n"),
    ("meta.yaml", b"name: [a"), ("meta.yaml", b"name: a\n"),
]
for number, (file, content) in enumerate(DAMAGE):
    store = Path(sys.argv[1], str(number))
    client = MlflowClient(store.as_uri())
    run = client.create_run("0").info.run_id
    (store / "0" / file.format(run=run)).write_bytes(content)
    try:
        client.get_experiment("0")
        client.search_runs(["0"])
    except Exception:
        cause = classify(traceback.format_exc())
        assert cause and cause.name == "mlflow_store_damaged", (file, content)
        print("recognised")
"""


def test_damage_is_recognised_from_mlflows_own_errors(stack_env, tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], env=stack_env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("recognised") >= 9
