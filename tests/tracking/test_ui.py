"""MLflow's real UI, in a real browser, on a store that was repaired and migrated."""

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import psutil
import pytest

from monai_ddp_ext.tracking import migrate_store, repair_store
from tests.tracking.damages import everything_at_once
from tests.tracking.stores import LIVER, age

CHROMIUM = shutil.which("chromium")
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--window-size=1600,900"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]


@contextmanager
def mlflow_server(uri, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "mlflow", "server", "--backend-store-uri", uri, "--workers", "1"]
    env = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (folder / "server.log").open("w") as log:
        address = ["--host", "127.0.0.1", "--port", str(port)]
        server = psutil.Popen(command + address, env=env, cwd=folder, stdout=log, stderr=log)
    try:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + 300
        while True:
            assert server.poll() is None and time.monotonic() < deadline, (folder / "server.log").read_text()
            with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health", timeout=60):
                break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in (*server.children(recursive=True), server):
                process.kill()
        server.wait()


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
def test_the_ui_lists_the_runs(store, newest, tmp_path):
    everything_at_once(store)
    assert repair_store(age(store.root)).ok
    uri = migrate_store(store.root, newest.database(tmp_path / "mlflow.db")).uri
    with mlflow_server(uri, tmp_path) as address:
        browser = [CHROMIUM, *FLAGS, f"--user-data-dir={tmp_path / 'profile'}", "--no-proxy-server"]
        page = subprocess.run(
            [*browser, "--virtual-time-budget=20000", "--dump-dom", f"{address}/#/experiments/{LIVER}/runs"],
            capture_output=True,
            text=True,
            timeout=300,
        ).stdout
    assert [name for name in ("recovered-407", "fold-0f", "fold-e1") if name not in page] == []
