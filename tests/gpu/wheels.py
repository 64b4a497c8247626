"""Download the wheels that the GPU test kit needs on a machine without a network: `python -m tests.gpu.wheels`."""

import argparse
import json
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from tests.gpu import ROOT

WHEELS = ROOT / ".gpu-wheels"
MAX_BYTES = 55_000_000
_TARGET = "target.json"


def tree():
    """The files that travel with the wheels: all that git does not ignore."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.split("\0")
    return [ROOT / name for name in names if (ROOT / name).is_file()]


def check_size(files, wheels):
    """Return a line with the sizes, or exit if they are too large."""
    own, added = (sum(path.stat().st_size for path in paths) for paths in (files, wheels))
    sizes = f"{own / 1e6:.1f} MB of tree and {added / 1e6:.1f} MB in {len(wheels)} wheels"
    if own + added > MAX_BYTES:
        largest = max([*files, *wheels], key=lambda path: path.stat().st_size)
        sys.exit(f"{sizes} exceed {MAX_BYTES / 1e6:.0f} MB. The largest file is {largest.name}.")
    return sizes


def gather(python="3.12", machine="x86_64"):
    # pip matches each tag exactly. torch's own wheels need glibc 2.28.
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    command = [sys.executable, "-m", "pip", "download", "-q", "--only-binary=:all:", f"--python-version={python}"]
    command += ["--no-deps"]  # MONAI Label's own requirements must never be resolved.
    command += [f"--platform={tag}_{machine}" for tag in tags]
    with tempfile.TemporaryDirectory() as folder:
        if subprocess.run([*command, "-r", ROOT / "requirements" / "gpu-kit.txt", "-d", folder]).returncode:
            sys.exit("pip could not download the wheels.")
        sizes = check_size(tree(), list(Path(folder).iterdir()))
        Path(folder, _TARGET).write_text(json.dumps([python, machine]))
        shutil.rmtree(WHEELS, ignore_errors=True)
        shutil.copytree(folder, WHEELS)
    WHEELS.chmod(0o755)
    print(f"{sizes}, for Python {python} on {machine}. The wheels are in {WHEELS.name}/.")


def unpack(wheels, site):
    """Install without pip: a wheel is a zip file, and the kit runs none of their scripts."""
    if not (wheels / _TARGET).exists():
        sys.exit(f"{wheels.name}/ has no wheels. Run `make gpu-wheels` where there is a network, or pass --installed.")
    here = ["{}.{}".format(*sys.version_info), platform.machine()]
    if (target := json.loads((wheels / _TARGET).read_text())) != here:
        sys.exit(
            "The wheels are for Python {} on {}, but this is Python {} on {}. ".format(*target, *here)
            + "Gather them with `python -m tests.gpu.wheels --python {} --machine {}`.".format(*here)
        )
    files, done = sorted(wheels.glob("*.whl")), site / "unpacked.txt"
    names = "\n".join(file.name for file in files)
    if done.exists() and done.read_text() == names:
        return
    shutil.rmtree(site, ignore_errors=True)
    for file in files:
        with zipfile.ZipFile(file) as wheel:
            wheel.extractall(site)
    done.write_text(names)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the GPU machine's Python (default: %(default)s)")
    parser.add_argument("--machine", default="x86_64", help="its processor, as in `uname -m` (default: %(default)s)")
    gather(**vars(parser.parse_args()))
