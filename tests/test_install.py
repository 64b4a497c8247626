"""The package as users get it: built, installed and run outside the checkout."""

import os
import re
import subprocess
import sys
from importlib.metadata import distribution, version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from monai_ddp_ext import __version__
from monai_ddp_ext.compat.installed import SUPPORTED, release
from tests.bundle import toy
from tests.stacks import stacks

ROOT = Path(__file__).parents[1]


def run(folder, *words):
    """With the copy in `folder / "site"` ahead of the checkout."""
    site = folder / "site"
    env = {**os.environ, "PYTHONPATH": str(site), "PATH": f"{site / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(list(map(str, words)), cwd=folder, env=env, capture_output=True, text=True)


def output(folder, *words):
    done = run(folder, *words)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def install(folder, source):
    pip, offline = [sys.executable, "-m", "pip"], ["-q", "--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        output(folder, *pip, "wheel", *offline, ROOT)
        (package,) = folder.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this copy is no git checkout")
    output(folder, *pip, "install", *offline, "--target", "site", package)
    return folder / "site"


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.extended)])
def test_an_install_has_all_its_files(tmp_path, source):
    site = install(tmp_path, source)
    assert __version__ in output(tmp_path, "monai-ddp", "--version")
    overlay = Path(output(tmp_path, "monai-ddp", "bundle", "overlay"))
    assert overlay.is_file() and site in overlay.parents
    output(tmp_path, "monai-ddp", "label", "init", "wrapper")
    assert (tmp_path / "wrapper" / "main.py").read_bytes() == (ROOT / "apps" / "ddp_ext" / "main.py").read_bytes()
    for file in (ROOT / "apps" / "brain_tissue").rglob("*.py"):
        assert (site / "monai_ddp_ext" / file.relative_to(ROOT)).is_file()
    assert (site / "monai_ddp_ext" / "py.typed").is_file()
    assert list(site.glob("*.dist-info/licenses/LICENSE"))


@pytest.mark.extended
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_install(tmp_path, source):
    install(tmp_path, source)
    output(tmp_path, "monai-ddp", "demo")
    assert (tmp_path / "demo" / "demo.png").is_file()
    (log,) = tmp_path.glob("demo/*/server.log")
    assert str(ROOT / "monai_ddp_ext") not in log.read_text()


@pytest.mark.extended
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_overlay_trains_from_an_install(tmp_path, source):
    (install(tmp_path, source) / "tests").symlink_to(ROOT / "tests")
    files = [*toy.write(tmp_path, toy.nested(tmp_path)), output(tmp_path, "monai-ddp", "bundle", "overlay")]
    output(tmp_path, *toy.TORCHRUN, "--config_file", list(map(str, files)))
    assert '"status": "completed"' in (tmp_path / "eval" / "ddp_ext" / "training.json").read_text()


def test_no_requirement_would_change_a_version_that_monai_label_has():
    ours = [Requirement(line) for line in distribution("monai-ddp-ext").requires if "extra ==" not in line]
    assert "monailabel" not in [each.name for each in ours]
    assert all(limit.operator == ">=" for each in ours for limit in each.specifier)
    labels = {each.name.lower(): each for each in map(Requirement, distribution("monailabel").requires)}
    for each in ours:
        assert version(each.name) in each.specifier
        pins = [limit.version for limit in labels.get(each.name, each).specifier if limit.operator == "=="]
        assert all(pin in each.specifier for pin in pins), each


def test_the_declared_versions_are_those_that_are_run():
    declared = dict(re.findall(r'"([\w-]+)>=([\d.]+)"', (ROOT / "pyproject.toml").read_text()))
    newest = (ROOT / "requirements" / "stack.txt").read_text().split()
    run = [dict(pin.split("==") for pin in pins if "==" in pin) for _, pins in (*stacks().values(), ("", newest))]
    assert {name: Version(run[0][name]) for name in declared} == {name: Version(v) for name, v in declared.items()}
    for name in SUPPORTED.keys() - {"monailabel"}:
        series = release(SUPPORTED[name].newest)
        assert SUPPORTED[name].oldest == declared[name]
        assert max(release(pins[name]) for pins in run if name in pins)[: len(series)] == series
    first, last = (release(each)[1] for each in SUPPORTED["torch"][:2])
    assert {release(pins["torch"])[1] for pins in run} == set(range(first, last + 1))
    assert {python for python, _ in stacks().values()} == {"3.10", "3.11", "3.12", "3.13"}


@pytest.fixture
def without_label(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys; sys.modules['monailabel'] = None")
    return tmp_path


def test_without_monai_label_its_integration_says_what_to_install(without_label):
    for words in (["monai-ddp", "demo"], [sys.executable, "-c", "from monai_ddp_ext.label import harden"]):
        done = run(without_label, *words)
        assert done.returncode and "pip install monailabel" in done.stderr


@pytest.mark.extended
def test_without_monai_label_the_other_integrations_work(without_label):
    (without_label / "site" / "tests").symlink_to(ROOT / "tests")
    files = toy.write(without_label, toy.nested(without_label))
    output(without_label, "monai-ddp", "bundle", "run", "--workers", 2, "--config_file", *files)
    assert '"finished"' in (without_label / "eval" / "ddp_ext" / "report.json").read_text()
    output(without_label, sys.executable, ROOT / "apps" / "auto3dseg" / "run.py", "work", "--workers", 2)
