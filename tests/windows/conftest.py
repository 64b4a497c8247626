"""Windows' own CPython, under Wine. `make test-windows` builds it, and names it in WINDOWS_PYTHON."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


class Windows:
    def __init__(self, prefix):
        self.python = Path(os.environ["WINDOWS_PYTHON"])
        self.env = {**os.environ, "WINEPREFIX": str(prefix), "WINEDEBUG": "-all", "LC_ALL": "C.UTF-8"}
        self.env |= {"WINEPATH": f"{self.path(self.python.parent)};{self.path(self.python.parent / 'Library/bin')}"}
        self.env |= {"PYTHONPATH": self.path(ROOT)}

    @staticmethod
    def path(path):
        return "Z:" + str(path).replace("/", "\\")

    def run(self, *arguments, folder):
        """Python's exit code and output. Under Wine it can use only pipes for its standard streams."""
        command = ["wine", self.python, *(self.path(each) if isinstance(each, Path) else each for each in arguments)]
        pipes = {"input": "", "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(command, env=self.env, cwd=folder, text=True, errors="replace", **pipes)
        return done.returncode, done.stdout


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    if "WINDOWS_PYTHON" not in os.environ:
        pytest.skip("`make test-windows` runs these")
    system = Windows(tmp_path_factory.mktemp("wine"))
    # Started here and kept running, or Wine's own services would inherit a test's pipe and hold it open.
    for command in (["wineserver", "--persistent"], ["wineboot", "--init"]):
        subprocess.run(command, env=system.env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
    yield system
    subprocess.run(["wineserver", "--kill"], env=system.env)  # That of this prefix alone.
