"""`monai-ddp doctor`'s trial: real workers add up known numbers, and a failure is narrowed down to two GPUs."""

import json
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from monai_ddp_ext.devices import Gpu, Placement
from monai_ddp_ext.diagnose.preflight import CheckResult, size

Trial = Callable[[Placement, Mapping[str, str]], CheckResult]

_START_SECONDS = 180  # for importing torch, perhaps from a slow file server
_WITHOUT_P2P = {"NCCL_P2P_DISABLE": "1"}


def check_all_reduce(placement: Placement, timeout: float, env: Mapping[str, str] | None = None) -> CheckResult:
    """The workers get `timeout` seconds by the clock, since a GPU that hangs keeps its worker busy."""
    from monai_ddp_ext.launch import Job, supervise

    with tempfile.TemporaryDirectory(prefix="monai-ddp-doctor-") as folder:
        result, overran = Path(folder, "result.json"), threading.Event()
        argv = ["-m", "monai_ddp_ext.doctor.trial_worker", str(result)]
        job = Job(argv, placement, Path(folder), hang_timeout="off", env=env or {}, stop_timeout=1)
        threading.Thread(target=_limit, args=(job.stop, overran, result, timeout), daemon=True).start()
        try:
            report = supervise(job)
        finally:
            job.stop.set()
        if report.status == "stopped" and not overran.is_set():
            raise KeyboardInterrupt
        if report.status == "stopped":
            return CheckResult(
                "all_reduce", "error", f"{placement}: hang. The all-reduce did not end in {timeout:.0f} s."
            )
        if report.status != "finished":
            return CheckResult("all_reduce", "error", f"{placement}: {report.cause}. {report.evidence} {report.remedy}")
        trial = json.loads(result.read_text())
    took = f"{size(trial['bytes'])} in {trial['seconds'] * 1000:.0f} ms"
    return CheckResult("all_reduce", "ok", f"{placement} got the right sums over {trial['backend']} ({took}).")


def _limit(stop: threading.Event, overran: threading.Event, result: Path, timeout: float) -> None:
    """Stop the trial `timeout` seconds after the worker has imported torch and created its result file."""
    deadline = time.monotonic() + _START_SECONDS
    while not (result.exists() or stop.wait(0.1)) and time.monotonic() < deadline:
        pass
    if not stop.wait(timeout):
        overran.set()
        stop.set()


def check_links(placement: Placement, trial: Trial) -> CheckResult:
    """Try all the GPUs together. If that fails, name the fewest that fail, and whether they need peer-to-peer off."""
    found = trial(placement, {})
    if found.level == "ok" or len(placement.gpus) < 2:
        return found
    failing = _fewest_that_fail(placement, lambda gpus: trial(_only(placement, gpus), {}).level != "ok")
    names = " and ".join(map(str, failing)) if len(failing) == 2 else f"No pair that was tried fails, but {placement}"
    if trial(_only(placement, failing), _WITHOUT_P2P).level == "ok":
        remedy = "NCCL_P2P_DISABLE=1 cures it: train with that, or have ACS or the IOMMU switched off."
    else:
        remedy = "NCCL_P2P_DISABLE=1 does not cure it: leave one of them out, and look for Xid lines in dmesg."
    return replace(found, message=f"{found.message} {names} fail together. {remedy}")


def _fewest_that_fail(placement: Placement, fails: Callable[[tuple[Gpu, ...]], bool]) -> tuple[Gpu, ...]:
    """Add GPUs until the trial fails, then pair the last with each before it: at most 2 trials for each GPU."""
    gpus = placement.gpus
    count = next((count for count in range(2, len(gpus)) if fails(gpus[:count])), len(gpus))
    if count == 2:
        return gpus[:2]
    pairs = ((other, gpus[count - 1]) for other in gpus[: count - 1])
    return next(filter(fails, pairs), gpus)


def _only(placement: Placement, gpus: tuple[Gpu, ...]) -> Placement:
    return replace(placement, workers=len(gpus), gpus=gpus, notes=())
