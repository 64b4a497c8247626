"""Rehearse the GPU test kit as it will be used, but on the CPU: `python -m tests.gpu.rehearsal [CHECK ...]`.

It gets a copy of the tree and the wheels, a Python with only torch, NumPy and pytest, and no network. That Python comes
from micromamba, takes 5 GB, and is kept in `.stacks/`.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.gpu import ROOT, wheels
from tests.stacks import HOME, run

PYTHON, PACKAGES = "3.12", ["torch==2.11.0", "numpy==2.5.2", "pytest"]
OFFLINE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def bare_python():
    folder, recipe = HOME / "gpu-kit", repr([PYTHON, PACKAGES])
    python, done = folder / "bin" / "python", folder / "built"
    if not (done.exists() and done.read_text() == recipe):
        shutil.rmtree(folder, ignore_errors=True)
        run("micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", f"python={PYTHON}")
        install = [sys.executable, "-m", "uv", "pip", "install", "-q", "--no-cache", "--only-binary", ":all:"]
        run(*install, "--python", python, *PACKAGES)
        done.write_text(recipe)
    return python


def main(words):
    if missing := [tool for tool in ("micromamba", "unshare", "ip") if not shutil.which(tool)]:
        sys.exit(f"Install {' and '.join(missing)} first.")
    python = bare_python()
    wheels.gather(PYTHON)
    with tempfile.TemporaryDirectory(prefix="gpu-kit-") as folder:
        for file in [*wheels.tree(), *wheels.WHEELS.iterdir()]:
            copy = Path(folder, "tree", file.relative_to(ROOT))
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
        bare = ["env", "-i", f"HOME={folder}", f"PATH={python.parent}:/usr/bin:/bin"]
        kit = [python, "-m", "tests.gpu", "--cpu", "--out", ROOT / ".gpu-kit" / "rehearsal", *words]
        return subprocess.run([*OFFLINE, *bare, *kit], cwd=Path(folder, "tree")).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
