"""`monai-ddp run` as a process of its own."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager

import psutil

from tests.launch.faults import left_behind
from tests.waiting import wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Run(psutil.Popen):
    def ended(self):
        """The exit code, the report and the output, once nothing of the job is left."""
        code = self.wait(120)
        assert not left_behind(self.folder)
        return code, json.loads((self.folder / "report.json").read_text()), (self.folder / "output").read_text()


@contextmanager
def running(folder, *arguments):
    folder.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "monai_ddp_ext", "run", f"--state-dir={folder}", *map(str, arguments)]
    with (folder / "output").open("w") as output:
        run = Run(command, cwd=folder, stdout=output, stderr=subprocess.STDOUT, start_new_session=True)
    run.folder = folder
    try:
        yield run
    finally:
        if run.poll() is None:
            run.kill()
            run.wait()
        wait_until(lambda: not left_behind(folder), 20)
