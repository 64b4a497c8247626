"""A real `mlflow server` that goes down and comes back while a training runs."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import pytest
import requests
from ignite.engine import Events

from monai_ddp_ext.tracking.writer import writer
from tests.handlers.test_mlflow import counted, counting, own_folders, points, runs, statuses, warnings_of  # noqa: F401


class Server:
    def __init__(self, folder, backend=None):
        # By default a file store, which unlike a database would keep a point that is sent twice.
        self.backend = backend or (folder / "served").as_uri()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.uri, self.folder, self.process = f"http://127.0.0.1:{self.port}", folder, None

    def start(self):
        store = ["--backend-store-uri", self.backend, "--artifacts-destination", str(self.folder / "artifacts")]
        command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(self.port)]
        env = os.environ | {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        self.process = subprocess.Popen([*command, "--workers", "1", *store], env=env, start_new_session=True)
        while self.process.poll() is None:
            with suppress(requests.RequestException):
                return requests.get(f"{self.uri}/health", timeout=60)
            time.sleep(0.2)
        pytest.fail("the server did not start")

    def kill(self):
        if self.process:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None


@pytest.fixture
def server(tmp_path):
    yield (server := Server(tmp_path))
    server.kill()


@pytest.mark.extended
def test_an_outage_costs_one_warning_and_no_point(server, caplog):
    server.start()
    engine, handler = counting(server.uri)

    @engine.on(Events.ITERATION_COMPLETED(once=3))
    def _():
        handler._shared.begin().flush()
        server.kill()

    @engine.on(Events.ITERATION_COMPLETED(once=6))
    def _():
        while not warnings_of(caplog):
            time.sleep(0.05)
        server.start()

    before = random.getstate()
    engine.run(range(9))
    assert random.getstate() == before
    assert statuses(server.uri) == ["FINISHED"]
    assert points(server.uri, *runs(server.uri)) == counted(9)
    assert len(warnings_of(caplog)) == 1


@pytest.mark.extended
def test_a_training_that_never_saw_the_server_is_delivered_by_the_next(server, monkeypatch):
    from tests.handlers.test_mlflow import in_child

    monkeypatch.setattr(writer, "GRACE", 1)
    assert in_child(lambda: counting(server.uri)[0].run(range(4))) == 0
    monkeypatch.setattr(writer, "GRACE", 60)
    server.start()
    counting(server.uri)[0].run(range(2))
    assert statuses(server.uri) == ["FINISHED", "FINISHED"]
    assert [points(server.uri, run) for run in runs(server.uri)] == [counted(4), counted(2)]
