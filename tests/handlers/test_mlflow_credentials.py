"""Each integration trains against a real `mlflow server` whose URI has a password. Nothing that it leaves shows it."""

import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from mlflow import MlflowClient

from tests.handlers.test_mlflow_server import Server
from tests.label.hosting import TinyServer
from tests.matrix import drivers

pytestmark = pytest.mark.extended

PASSWORD = "hunter2"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server"))
    try:
        server.start()
        server.private_uri = server.uri.replace("://", f"://ada:{PASSWORD}@")
        yield server
    finally:
        server.kill()


def leaks(*folders):
    paths = [path for folder in folders for path in folder.rglob("*")]
    return [
        path for path in paths if PASSWORD in path.name or (path.is_file() and PASSWORD.encode() in path.read_bytes())
    ]


def statuses(server):
    client = MlflowClient(server.uri)
    return [run.info.status for run in client.search_runs([each.experiment_id for each in client.search_experiments()])]


@pytest.mark.parametrize("integration", [drivers.Script, drivers.Bundle, drivers.Auto3DSeg])
def test_a_training(server, tmp_path, integration):
    driver, before, own_files = integration(tmp_path), statuses(server), []
    driver.mlruns = SimpleNamespace(as_uri=lambda: server.private_uri)
    if integration is drivers.Auto3DSeg:
        driver._configure(mlflow_tracking_uri=server.private_uri)
        own_files = leaks(tmp_path)  # where the user wrote it
    job = driver.run()
    assert job.error is None, job.output
    assert statuses(server) == ["FINISHED", *before]
    assert f"{server.uri}/#/experiments/" in job.output
    assert leaks(tmp_path, server.folder) == own_files
    if integration is drivers.Bundle:
        assert "://***@127.0.0.1" in next(server.folder.rglob("config_*.json")).read_text()


def test_monai_label_over_http(server, tmp_path):
    before = statuses(server)
    with TinyServer(tmp_path, env=os.environ | {"MONAI_LABEL_TRACKING_URI": server.private_uri}) as label:
        info = label.call("GET", "/info/")
        shown = info.json()["trainers"]["one"]["config"]["tracking_uri"]
        assert shown == server.uri.replace("://", "://***@") and PASSWORD not in info.text
        assert label.train_sync("one", tracking_uri=f"{shown}/elsewhere").status_code == 400
        label.trained("one", max_epochs=1, tracking_uri=shown)  # as 3D Slicer sends it back
        status = label.train("one", {"max_epochs": 1, "name": "own", "tracking_uri": server.private_uri})
        assert PASSWORD not in str(status["details"]) + label.call("GET", "/info/").text
        assert "Tracking URI: http://***@" in label.output()
    assert statuses(server) == ["FINISHED", "FINISHED", *before]
    assert leaks(tmp_path, server.folder) == []


UNEDITED = """
import os, mlflow
with mlflow.start_run():
    pass
os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
mlflow.MlflowClient(os.environ["CLOSED"]).get_run("abc")
"""


def test_a_script_that_calls_mlflow_itself(server, tmp_path, monkeypatch):
    (script := tmp_path / "train.py").write_text(UNEDITED)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.private_uri)
    supervised = ["-m", "monai_ddp_ext", "run", "--nproc-per-node", "1", "--state-dir", tmp_path / "state"]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("CLOSED", f"http://{PASSWORD}@127.0.0.1:{closed.getsockname()[1]}")
        stock, ours = (
            subprocess.run([sys.executable, *words, script], capture_output=True, text=True)
            for words in ([], supervised)
        )
    assert f"{server.private_uri}/#/" in stock.stdout + stock.stderr and f"to http://{PASSWORD}@" in stock.stderr
    assert f"{server.uri}/#/" in ours.stdout + ours.stderr and "to http://***@" in ours.stderr
    assert "to http://***@" in (tmp_path / "state" / "report.json").read_text()
    assert PASSWORD not in ours.stdout + ours.stderr and leaks(tmp_path) == []
