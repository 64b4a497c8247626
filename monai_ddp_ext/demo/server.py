"""A real MONAI Label server on loopback, for as long as a `with` block lasts."""

import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import requests

from monai_ddp_ext.errors import DDPExtError

START_SECONDS = 600


class Server:
    def __init__(
        self, app: Path, studies: Path, conf: Mapping[str, str], log: Path, env: Mapping[str, str] | None = None
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{port}", log
        self._http = requests.Session()
        self._http.trust_env = False  # A hospital's proxy cannot reach this machine's loopback.
        self._env = env
        self._command = [sys.executable, "-m", "monailabel.main", "start_server", "--host", "127.0.0.1"]
        self._command += ["--port", str(port), "--app", str(app), "--studies", str(studies)]
        self._command += [word for key, value in conf.items() for word in ("--conf", key, value)]

    def __enter__(self) -> "Server":
        with self.log.open("wb") as log:
            self._process = psutil.Popen(
                self._command, stdout=log, stderr=subprocess.STDOUT, env=self._env, cwd=self.log.parent
            )
        try:
            deadline = time.monotonic() + START_SECONDS
            while self._process.poll() is None and time.monotonic() < deadline:
                with suppress(requests.ConnectionError):
                    self.call("GET", "/info/")
                    return self
                time.sleep(0.2)
            raise DDPExtError("The MONAI Label server did not start:\n" + "\n".join(self.output().splitlines()[-8:]))
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        processes = []
        with suppress(psutil.NoSuchProcess):
            processes = [self._process, *self._process.children(recursive=True)]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()

    def call(self, method: str, route: str, **arguments: Any) -> requests.Response:
        return self._http.request(method, self.url + route, headers={"Connection": "close"}, **arguments)

    def output(self) -> str:
        return self.log.read_text(encoding="utf-8", errors="replace")

    def train(self, model: str, request: Mapping[str, Any], watch: Callable[[], None] | None = None) -> dict[str, Any]:
        """Train as 3D Slicer does, calling `watch` meanwhile. Returns the last reply of `GET /train`."""
        self.call("POST", f"/train/{model}", json=request).raise_for_status()
        while True:
            status = self._status()
            if status["status"] not in ("SUBMITTED", "RUNNING"):
                return status
            if watch:
                watch()
            time.sleep(0.2)

    def _status(self) -> dict[str, Any]:
        """The reply of `GET /train`, asked for again if it fails: one failed poll need not mean a failed training."""
        for _ in range(10):
            reply = self.call("GET", "/train/")
            if reply.ok:
                return dict(reply.json())
            time.sleep(0.2)
        raise DDPExtError(f"Asking how the training goes failed with status {reply.status_code}. See {self.log}.")

    def infer(self, model: str, image: str, label: Path) -> None:
        reply = self.call("POST", f"/infer/{model}", params={"image": image, "output": "image"})
        if not reply.ok:
            raise DDPExtError(f"Inference on {image} failed with status {reply.status_code}. See {self.log}.")
        label.write_bytes(reply.content)

    def workers(self) -> dict[int, psutil.Process]:
        """The workers that train now, by rank."""
        found: dict[int, psutil.Process] = {}
        for process in self._process.children(recursive=True):  # Parents come first; loader workers inherit RANK.
            with suppress(psutil.Error, KeyError):
                found.setdefault(int(process.environ()["RANK"]), process)
        return found
