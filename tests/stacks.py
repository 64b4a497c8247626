"""Build the stacks of `requirements/versions.txt` in `.stacks/`, and run the end-to-end tests on each.

    python -m tests.stacks [--keep] [NAME ...] [-- PYTEST_ARGUMENTS]

The name `windows` is the `image` stack for Windows, which runs under Wine. Each Python comes from micromamba, and the
libraries are their makers' wheels. A stack takes up to 7 GB, and is removed after its tests unless `--keep` is given.
"""

import argparse
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[1]
REQUIREMENTS, HOME = ROOT / "requirements", ROOT / ".stacks"
WINDOWS = "windows"
MARKS = {"lowest": "end_to_end", "image": "end_to_end and (image_only or not slow)"}


def stacks():
    """For each name, the Python version and the pins."""
    rows = [line.split() for line in (REQUIREMENTS / "versions.txt").read_text().splitlines()]
    return {row[0]: (row[1], row[2:]) for row in rows if row and row[0] != "#"}


def run(*words):
    return subprocess.run(list(map(str, words)), check=True, text=True, stdout=subprocess.PIPE, cwd=ROOT).stdout


def libraries(pins):
    """uv's arguments for all but MONAI Label, whose own requirements must never be resolved."""
    ours = [line.partition(";")[0] for line in metadata.requires("monai-ddp-ext")]
    unbounded = [line.partition(">=")[0] for line in ours]  # So that a bound of ours cannot move a version.
    files = ["-r", REQUIREMENTS / "testing.txt", "-r", REQUIREMENTS / "label-imports.txt"]
    return ["--no-cache", "--only-binary", ":all:", *pins, *unbounded, *files]


def build(folder, python, pins):
    run("micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", f"python={python}", "pip")
    pip = [folder / "bin" / "python", "-m", "pip"]
    run(sys.executable, "-m", "uv", "pip", "install", "-q", "--python", pip[0], *libraries(pins))
    run(
        *pip,
        "install",
        "-q",
        "--no-deps",
        "--no-build-isolation",
        "--root-user-action=ignore",
        "-r",
        REQUIREMENTS / "label.txt",
    )
    before = set(run(*pip, "list", "--format=freeze").split())
    run(*pip, "install", "-q", "--no-warn-conflicts", "--root-user-action=ignore", "-e", ROOT)
    if changed := before - set(run(*pip, "list", "--format=freeze").split()):
        sys.exit(f"Installing monai-ddp-ext replaced {', '.join(sorted(changed))}.")


def build_for_windows(folder, python, pins):
    run("micromamba", "create", "-qy", "-p", folder, "--platform", "win-64", "-c", "conda-forge", f"python={python}")
    shutil.rmtree(folder / "lib", ignore_errors=True)  # micromamba's, for Linux. Wine would take it for `Lib`.
    install = [sys.executable, "-m", "uv", "pip", "install", "-q", "--target", folder / "Lib" / "site-packages"]
    install += ["--python-platform", "windows", "--python-version", python]
    run(*install, *libraries(pins), "-r", REQUIREMENTS / "wine.txt")
    label = [line for line in (REQUIREMENTS / "label.txt").read_text().splitlines() if line[0] != "#"]
    label.remove("numpymaxflow")  # It has no wheel, and only scribbles need it.
    run(*install, "--no-deps", *label)


def passes(name, arguments):
    folder, is_windows = HOME / name, name == WINDOWS
    python, pins = stacks()["image" if is_windows else name]
    recipe = repr([python, pins, *(file.read_text() for file in sorted(REQUIREMENTS.glob("[ltw]*.txt")))])
    done = folder / "built"
    if not (done.exists() and done.read_text() == recipe):
        shutil.rmtree(folder, ignore_errors=True)
        (build_for_windows if is_windows else build)(folder, python, pins)
        done.write_text(recipe)
    if is_windows:
        command, env = [sys.executable, "-m", "pytest", "tests/windows"], {"WINDOWS_PYTHON": str(folder / "python.exe")}
    else:
        marks = MARKS.get(name, "end_to_end and not slow")
        command, env = [folder / "bin" / "python", "-m", "pytest", "-m", f"{marks} and not extended"], {}
    command += ["-q", "-n", "2", "--dist", "loadfile", *arguments]
    env["PYTHONDONTWRITEBYTECODE"] = ""  # uv compiles nothing, and the tests start hundreds of interpreters.
    return subprocess.run(command, cwd=ROOT, env={**os.environ, **env}).returncode == 0


def main(words):
    split = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keep", action="store_true")
    parser.add_argument("names", nargs="*", default=list(stacks()), metavar="NAME")
    given = parser.parse_args(words[:split])
    if unknown := set(given.names) - {*stacks(), WINDOWS}:
        parser.error(f"no stack is named {', '.join(unknown)}. There are: {', '.join(stacks())}, {WINDOWS}.")
    if missing := [tool for tool in ["micromamba", *["wine"] * (WINDOWS in given.names)] if not shutil.which(tool)]:
        parser.error(f"install {' and '.join(missing)} first.")
    results = {}
    for name in given.names:
        print(f"== {name}", flush=True)
        results[name] = passes(name, words[split + 1 :])
        if not given.keep:
            shutil.rmtree(HOME / name)
    print(*(f"{name}: {'ok' if passed else 'FAILED'}" for name, passed in results.items()), sep="\n")
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
