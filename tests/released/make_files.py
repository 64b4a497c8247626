"""Writes `files/` with the code of commit c1ad97a. Later code must read them, so never write them with later code.

mkdir /tmp/c1ad97a && git archive c1ad97a monai_ddp_ext | tar -x -C /tmp/c1ad97a
cd /tmp/c1ad97a && PYTHONPATH=/tmp/c1ad97a:CHECKOUT CHECKOUT/.venv/bin/python -m tests.released.make_files
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch
from ignite.engine import Engine

import monai_ddp_ext
from monai_ddp_ext.demo.history import write_damaged_store
from monai_ddp_ext.handlers import MLFlowHandler
from monai_ddp_ext.tracking import repair_store
from tests.matrix import drivers
from tests.released import plain

FILES = Path(__file__).with_name("files")
MADE_IN = Path("/tmp/released")  # the only path in them


def keep(folder, name, *patterns):
    for path in (path for pattern in patterns or ["**/*"] for path in folder.glob(pattern) if path.is_file()):
        target = FILES / name / path.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)


def handler():
    with suppress(plain.Interrupted):
        plain.train(MADE_IN / "unfinished", interrupt_in=3)
    keep(MADE_IN / "unfinished", "handler_unfinished")
    _, weights = plain.train(MADE_IN / "finished")
    keep(MADE_IN / "finished", "handler_finished")
    (FILES / "unbroken_weights.json").write_text(json.dumps(weights))


def integrations():
    """Each fails in epoch 3. Left out are the MLflow databases, for their size, and reports, for their tracebacks."""
    for name, driver, patterns in (
        ("bundle", drivers.Bundle, ["eval/ddp_ext/resume/*", "models/*"]),
        ("label", drivers.Label, ["toy/train_01/resume/*", "toy/train_01/*.pt", "toy.pt"]),
        ("auto3dseg", drivers.Auto3DSeg, ["*/monai_ddp/*/training.json", "*/model/*.pt", "*/model/progress.yaml"]),
    ):
        training = driver(MADE_IN / name)
        job = training.run("raise:3")
        assert job.epochs == [1, 2, 3] and "on fire" in job.report["evidence"], job.output
        keep(training.work, f"{name}_unfinished", *patterns)
        (FILES / f"{name}_weights.json").write_text(json.dumps(job.weights))
    job = training.run()
    assert job.error is None, job.output
    keep(training.work, "auto3dseg_finished", "*/monai_ddp/*/training.json", "*/model/progress.yaml")


def auto_ddp():
    with plain.group_of_one():
        network = monai_ddp_ext.AutoDDP(plain.PartlyUsed())
        plain.step(network)
        torch.save(network, FILES / "auto_ddp.pt")


def quarantine():
    damaged = write_damaged_store(MADE_IN / "repaired" / "store", "earlier")
    for path in (MADE_IN / "repaired").rglob("*"):
        os.utime(path, (1e9, 1e9))  # Or a repair takes the torn line for one that is being written.
    shutil.copyfile(damaged, FILES / "damaged_metric")
    assert repair_store(MADE_IN / "repaired" / "store").repaired
    keep(MADE_IN / "repaired", "repaired")


def report():
    script = MADE_IN / "train.py"
    script.write_text("import os, signal\nif os.environ['RANK'] == '1':\n    {}['label']\nsignal.pause()\n")
    flags = ["--nproc-per-node=2", f"--state-dir={MADE_IN / 'run'}"]
    assert subprocess.run([sys.executable, "-m", "monai_ddp_ext", "run", *flags, script]).returncode == 1
    keep(MADE_IN / "run", "run", "report.json")


def spool():
    """A whole training while its database cannot be opened."""
    (database := MADE_IN / "spooled" / "mlflow.db").mkdir(parents=True)
    engine = Engine(lambda engine, _: [engine.state.iteration / 4])
    MLFlowHandler(f"sqlite:///{database}", run_name="undelivered", close_on_complete=True).attach(engine)
    engine.run(range(3))
    keep(MADE_IN / "spooled", "spooled")


def refuse_local_paths():
    for path in filter(Path.is_file, FILES.rglob("*")):
        for local in (sys.prefix, sys.base_prefix, drivers.ROOT, Path.home(), Path.cwd()):
            assert os.fsencode(local) + b"/" not in path.read_bytes(), f"{path} names {local}"


if __name__ == "__main__":
    assert Path(monai_ddp_ext.__file__).parents[1].name == "c1ad97a", "see this file's first lines"
    MADE_IN.mkdir()
    shutil.rmtree(FILES, ignore_errors=True)
    FILES.mkdir()
    try:
        for make in (integrations, handler, auto_ddp, report, quarantine, spool, refuse_local_paths):
            make()
    finally:
        shutil.rmtree(MADE_IN)
    os._exit(0)  # The spool's writer would try again at a normal exit, and make its folder anew.
