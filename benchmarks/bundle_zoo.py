"""Train the model zoo's unmodified configs for one epoch on two CPU workers, and compare the workers' weights.

    python -m benchmarks.bundle_zoo ZOO_CHECKOUT/models [BUNDLE ...]

The workers are those of `monai-ddp bundle run`, but forked from this process, which saves importing MONAI each time.
"""

import argparse
import json
import multiprocessing
import os
import socket
import sys
import tempfile
import time
import traceback
import zlib
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch._dynamo
from monai.engines import Trainer

from benchmarks.bundle_zoo_recipes import RECIPES
from monai_ddp_ext.bundle import engines  # noqa: F401 (imported once, before forking)
from monai_ddp_ext.bundle.arguments import Arguments
from monai_ddp_ext.bundle.training import BundleTraining
from monai_ddp_ext.bundle.worker import work
from monai_ddp_ext.training.context import WorkerContext

TIMEOUT = 900


def checksum(trainer):
    optimizers = [held for held in vars(trainer).values() if isinstance(held, torch.optim.Optimizer)]
    weights = [each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]
    return [zlib.crc32(each.detach().contiguous().numpy()) for each in weights]


def worker(training, rank, port, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    os.environ["MONAI_DDP_DEVICE"] = "cpu"
    os.chdir(folder)  # Some bundles write a log into the working directory.
    log = (folder / f"rank{rank}.log").open("w")
    for stream in (1, 2):
        os.dup2(log.fileno(), stream)
    facts, run = {}, Trainer.run

    def watched(trainer):
        before = checksum(trainer)
        run(trainer)
        facts.update(weights=checksum(trainer), changed=checksum(trainer) != before, steps=trainer.state.iteration)

    Trainer.run = watched
    try:
        work(training.arguments, replace(WorkerContext.inherited(training.folder), options=training.options))
    except Exception as error:
        traceback.print_exc()
        while error.__cause__:
            error = error.__cause__
        facts = {"error": f"{type(error).__name__}: {str(error).strip()[:200]}", "when": time.time()}
    (folder / f"rank{rank}.json").write_text(json.dumps(facts))
    sys.exit("error" in facts)


def train(recipe, zoo, folder):
    """What happened, in a few words that begin with "trained" if all is well."""
    training = BundleTraining.plan(Arguments(recipe.files(zoo), {}, recipe.prepare(zoo, folder)), {})
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=worker, args=(training, rank, port, folder)) for rank in range(2)]
    for process in ranks:
        process.start()
    wait([process.sentinel for process in ranks], TIMEOUT)
    for process in ranks:
        process.join(120)
        process.kill()
    facts = [json.loads(path.read_text()) for path in sorted(folder.glob("rank?.json"))]
    if failures := [each for each in facts if "error" in each]:
        return "failed: " + min(failures, key=lambda each: each["when"])["error"]
    if len(facts) < 2:
        return "failed: a worker died or hung"
    if facts[0] != facts[1] or not facts[0].get("changed"):
        return "wrong: the workers' weights differ, or did not change"
    return f"trained: {facts[0]['steps']} step(s), equal weights"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("names", nargs="*", help="beginnings of bundles' names; all by default")
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the data and logs")
    given = parser.parse_args()
    sys.dont_write_bytecode = True  # The checkout stays as it is.
    torch.set_num_threads(1)
    outcomes = []
    with tempfile.TemporaryDirectory() as scratch:
        for recipe in RECIPES:
            if recipe.name.startswith(tuple(given.names) or ""):
                started, folder = time.monotonic(), Path(given.keep or scratch, recipe.name.replace(":", "-"))
                try:
                    outcomes.append(train(recipe, given.zoo.absolute(), folder.absolute()))
                except Exception as error:
                    outcomes.append(f"not started: {error.__cause__ or error!r}")
                print(f"{recipe.name:58} {time.monotonic() - started:4.0f} s  {outcomes[-1]}", flush=True)
    sys.exit(not all(outcome.startswith("trained") for outcome in outcomes))


if __name__ == "__main__":
    main()
