"""MLflow's real UI, in a real browser, on a store that was repaired and migrated."""

import os
import socket
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import psutil
import pytest

from monai_ddp_ext.tracking import migrate_store, repair_store
from tests.browser import document, needs_browser
from tests.tracking.damages import everything_at_once
from tests.tracking.stores import LIVER, age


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


@needs_browser
@pytest.mark.extended
def test_the_ui_lists_the_runs(store, newest, tmp_path):
    everything_at_once(store)
    assert repair_store(age(store.root)).ok
    uri = migrate_store(store.root, newest.database(tmp_path / "mlflow.db")).uri
    with mlflow_server(uri, tmp_path) as address:
        page = document(f"{address}/#/experiments/{LIVER}/runs", tmp_path, "--virtual-time-budget=20000")
    assert [name for name in ("recovered-407", "fold-0f", "fold-e1") if name not in page] == []
