"""Both stacks' real MLflow as judges. Each is started once, since importing it takes seconds."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.conftest import OLDER


class StockError(Exception):
    pass


class Stock:
    """Calls the functions of stock_worker.py."""

    def __init__(self, name, folder):
        self.name, self.folder = name, folder
        env = {**os.environ, "MLFLOW_ALLOW_FILE_STORE": "true"} | (
            {"PYTHONPATH": str(OLDER)} if name == "older" else {}
        )
        env.pop("MLFLOW_TRACKING_URI", None)
        command = [sys.executable, str(Path(__file__).with_name("stock_worker.py"))]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, env=env, cwd=folder, text=True, **pipes)

    def send(self, *words):
        print(json.dumps(words, default=str), file=self.process.stdin, flush=True)

    def receive(self):
        answer = json.loads(self.process.stdout.readline())
        if "error" in answer:
            raise StockError(answer["error"])
        return answer["result"]

    def __call__(self, *words):
        self.send(*words)
        return self.receive()

    def read(self, place):
        return self("read", f"sqlite:///{place}" if place.suffix == ".db" else place.as_uri())

    def written(self):
        """A store that this MLflow wrote. Not to be changed."""
        root = self.folder / "written" / "mlruns"
        if not root.exists():
            root.parent.mkdir()
            self("write", root.as_uri(), root.parent)
        return root

    def database(self, path):
        """A copy of a database that this MLflow created."""
        blank = self.folder / "blank.db"
        if not blank.exists():
            self.read(blank)
        return Path(shutil.copy(blank, path))

    def close(self):
        self.process.communicate(timeout=60)
