"""The checks of `monai-ddp doctor` that are too slow to run before every training."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from monai_ddp_ext.compat.mlflow import refuses_file_stores
from monai_ddp_ext.devices import Inventory
from monai_ddp_ext.diagnose.preflight import CheckResult
from monai_ddp_ext.doctor.trial import check_all_reduce as check_all_reduce
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.tracking.filestore.check import check_store
from monai_ddp_ext.tracking.filestore.findings import counted
from monai_ddp_ext.tracking.filestore.layout import local_path

SQLITE = "sqlite:///"
_USUAL_STORES = ("", "model/*/*/", "eval/")  # the folder itself, a MONAI Label app, a bundle


@dataclass(frozen=True)
class Build:
    """What the installed torch can do here."""

    version: str
    cuda: str | None
    gloo: bool
    nccl: bool
    sees_gpus: bool


def torch_build() -> Build:
    import torch
    import torch.distributed as dist

    gloo, nccl = dist.is_available() and dist.is_gloo_available(), dist.is_available() and dist.is_nccl_available()
    return Build(torch.__version__, torch.version.cuda or torch.version.hip, gloo, nccl, torch.cuda.is_available())


def check_gpus(inventory: Inventory) -> Iterator[CheckResult]:
    yield from (CheckResult("gpus", "warning", note) for note in inventory.notes)
    if not inventory.gpus:
        mask = "" if inventory.mask is None else f" (CUDA_VISIBLE_DEVICES is '{inventory.mask}')"
        yield CheckResult("gpus", "warning", f"No GPU is visible{mask}. Training runs on the CPU.")
    for gpu in inventory.gpus:
        fact = f"{gpu}: {gpu.name or 'unknown model'}, {gpu.memory}."
        if drawback := inventory.drawback(gpu):
            yield CheckResult("gpus", "warning", f"{fact} It is skipped unless you name it: {drawback}.")
        else:
            yield CheckResult("gpus", "ok", fact)


def check_backend(build: Build, gpus: int) -> CheckResult:
    torch = f"torch {build.version}"
    reinstall = "Install the build that pytorch.org lists for this machine."
    if not build.gloo:
        return CheckResult("backend", "error", f"{torch} was built without gloo, which the workers need. {reinstall}")
    if not gpus:
        if build.sees_gpus:
            return CheckResult("backend", "warning", f"{torch} sees a GPU that NVIDIA's driver library does not list.")
        return CheckResult("backend", "ok", f"{torch} has gloo, for CPU workers.")
    if build.cuda is None:
        return CheckResult(
            "backend", "error", f"{torch} was built without CUDA, so it cannot use the GPUs. {reinstall}"
        )
    if not build.sees_gpus:
        advice = "Update the driver, or install a torch for the CUDA version that nvidia-smi shows."
        return CheckResult("backend", "error", f"{torch} cannot start CUDA {build.cuda} on this driver. {advice}")
    if not build.nccl:
        return CheckResult("backend", "warning", f"{torch} has no NCCL. To train on several GPUs, use Linux or WSL 2.")
    return CheckResult("backend", "ok", f"{torch} has CUDA {build.cuda}, NCCL and gloo.")


def stores_near(folder: Path) -> list[str]:
    """The store in MLFLOW_TRACKING_URI, and those in the usual places under `folder`."""
    found = [path for place in _USUAL_STORES for name in ("mlruns", "ml*.db") for path in folder.glob(place + name)]
    named = os.environ.get("MLFLOW_TRACKING_URI", "").strip()
    return [named] * bool(named) + sorted(map(str, found))


def check_stores(stores: list[str]) -> Iterator[CheckResult]:
    if not stores:
        yield CheckResult("store", "ok", "No MLflow store was found here. Name one with --store.")
    for store in dict.fromkeys(stores):
        path = Path(store.removeprefix(SQLITE).partition("?")[0]) if store.startswith(SQLITE) else local_path(store)
        if path is None:
            # Only the scheme is shown: such a URI may hold a password.
            yield CheckResult(
                "store", "ok", f"The {urlsplit(store).scheme} store is on a server, and was not contacted."
            )
        elif not os.path.exists(path):
            yield CheckResult("store", "warning", f"{path} does not exist. The first training creates it.")
        else:
            yield _check_database(path) if path.is_file() else _check_files(path)


def _check_files(path: Path) -> CheckResult:
    try:
        report = check_store(path)
    except UsageError as failure:
        return CheckResult("store", "warning", str(failure))
    if not report.ok:
        damage = f"{path} is damaged in {counted(len(report.damage), 'place')}, first at {report.damage[0]}."
        return CheckResult("store", "error", f'{damage} Run: monai-ddp mlflow repair "{path}"')
    sound = f"{path} is sound: {counted(report.runs, 'run')}, {counted(report.points, 'point')}."
    if report.runs and refuses_file_stores() and not path.with_name("mlflow.db").exists():
        advice = f'monai-ddp mlflow migrate "{path}" --to "{path.with_name("mlflow.db")}"'
        return CheckResult("store", "warning", f"{sound} But this MONAI or MLflow refuses file stores. Run: {advice}")
    return CheckResult("store", "ok", sound)


def _check_database(path: Path) -> CheckResult:
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True, timeout=2)) as database:
            (verdict,) = database.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.OperationalError as failure:
        return CheckResult("store", "warning", f"{path} cannot be read now: {failure}.")
    except sqlite3.DatabaseError as failure:
        verdict = str(failure)
    if verdict == "ok":
        return CheckResult("store", "ok", f"{path} is a sound SQLite database.")
    damage = " ".join(verdict.split())
    return CheckResult("store", "error", f"{path} is damaged: {damage}. Restore a backup, or try sqlite3's .recover.")
