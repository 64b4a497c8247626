"""The rows of the table. Each starts a job, raises `Failed` unless the outcome is right, and returns its figures."""

import json
import shutil
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from tests.gpu import ROOT
from tests.gpu.jobs import Skipped, expect

HANG_TIMEOUT = 8


@dataclass(frozen=True)
class Check:
    name: str
    function: Callable
    seconds: float
    stand_in: str = ""
    """What a rehearsal replaces, beyond the CPU for the GPU and gloo for NCCL."""


def doctor(job):
    code = job.python("monai_ddp_ext", "doctor")
    lines = (job.folder / "output.log").read_text(errors="replace").splitlines()
    expect(code == 0, next((line for line in lines if line.startswith("error")), job.last_line()))
    listed, counted = sum(line.split()[1:3] == ["gpus", "GPU"] for line in lines), len(job.machine["gpus"])
    expect(listed == counted, f"it lists {listed} GPUs, and CUDA {counted}")
    return f"GPUs: {listed}, warnings: {sum(line.startswith('warning') for line in lines)}"


def placement(job):
    return ", ".join(f"rank {rank} on {each['device']}" for rank, each in enumerate(job.results(job.run("placement"))))


def graphs(job):
    first, second = job.results(job.run("graphs"))
    expect(first["decisions"] == second["decisions"], "the ranks decided on different modes")
    return f"{len(first['decisions'])} graphs have one process's gradients"


def steady_steps(job):
    first, _ = job.results(job.run("steady_steps"))
    return f"{first['early']} of {first['sent']} all-reduces overlap backward; drift is caught"


def sync_batch_norm(job, env=None):
    error = max(each["error"] for each in job.results(job.run("sync_batch_norm", env=env)))
    return f"gradients within {error:.0e} of one process's"


def launch_blocking(job):
    return sync_batch_norm(job, {"CUDA_LAUNCH_BLOCKING": "1"})


def amp_resume(job):
    report = job.run("amp_resume", restarts=1, env={"CUBLAS_WORKSPACE_CONFIG": ":4096:8"})
    first, _ = _same_weights(job, report)
    attempts = [(each["cause"], each["rank"]) for each in report["attempts"]]
    expect(attempts == [("killed", 1), (None, None)], f"the attempts ended with {attempts}")
    unbroken = job.read("unbroken0.json")
    expect(0 < len(first["losses"]) < len(unbroken["losses"]), "the restart did not continue from a checkpoint")
    expect(first["weights"] == unbroken["weights"], "the weights differ from those of an unbroken training")
    expect(first["scaler"] == unbroken["scaler"], "the GradScaler differs from that of an unbroken training")
    expect(_logged(job.folder / "mlflow.db", "loss") == unbroken["losses"], "MLflow's losses are not the training's")
    return (
        f"same bits as unbroken; loss scale {first['scaler']['scale']:.0f}; {len(unbroken['losses'])} steps in MLflow"
    )


def bundle(job):
    configs = shutil.copytree(ROOT / "apps" / "tissue_bundle" / "configs", job.folder / "configs")
    expect(job.python("tests.gpu.cases", "studies") == 0, job.last_line())
    ours = {
        "+imports": ["$import tests.gpu.workers.results as results"],
        "train#trainer#amp": True,
        "+run": ["$results.record_network(@network)"],
    }
    (configs / "kit.json").write_text(json.dumps(ours))
    files = [str(configs / name) for name in ("train.json", "multi_gpu_train.json", "kit.json")]
    flags = ["--workers=2", f"--gpus={job.gpus}", "--max-restarts=0", "--state-dir=state"]
    settings = ["--config_file", files, "--bundle_root", job.folder, "--epochs", 2, "--tracking", "mlflow"]
    job.python("monai_ddp_ext", "bundle", "run", *flags, *settings, ranks=True)
    return _trained(job, job.read("state/report.json"), job.folder / "models" / "model.pt")


def label(job):
    if "monailabel" not in job.machine["versions"]:
        raise Skipped("monailabel is not installed")
    expect(job.python("tests.gpu.cases", "studies") == 0, job.last_line())
    code = job.python("tests.gpu.workers.label", job.gpus, ranks=True)
    figures = _trained(job, job.read("model/train_01/report.json"), job.folder / "published.pt")
    expect(code == 0, job.last_line())
    return figures


def slow_rank(job):
    return _hang(job, "sleep", ranks=[1])


def wedge(job):
    return _hang(job, "wedge", ranks=[None, 1])


def assertion(job):
    cause, words = "label_out_of_range", "assert" if job.on_gpu else "out of bounds"
    report = _failure(job, job.run("faults", "assertion", restarts=1), cause, ranks=[1])
    expect(words in report["evidence"].lower(), f"the evidence is: {report['evidence']}")
    return f"{cause} on rank 1, not restarted"


def out_of_memory(job):
    cause = "gpu_out_of_memory" if job.on_gpu else "host_out_of_memory"
    _failure(job, job.run("faults", "out_of_memory", restarts=1), cause, ranks=[1])
    return f"{cause} on rank 1, not restarted"


def less_memory(job):
    """On one rank, since each process has its own cap."""

    def train(state, *arguments):
        flags = [f"--gpus={0 if job.on_gpu else 'cpu'}", "--resume=auto", "--memory=split", f"--state-dir={state}"]
        job.python("monai_ddp_ext", "run", *flags, "-m", "tests.gpu.workers.less_memory", *arguments)
        report = job.read(f"{state}/report.json")
        expect(report["status"] == "finished", f"{report['cause']}: {report['evidence']}")
        return report, job.read("result.json")

    (_, free), (report, capped) = train("free", 4), train("capped", 4, 8)
    used = job.read("capped/memory.json")["remedies"]
    missing = [name for name in _REMEDIES if not used[name]]
    expect(not missing, f"it fitted without {', '.join(missing)}")
    error = max(abs(one - other) for one, other in zip(free["weights"], capped["weights"], strict=True))
    expect(error < 1e-4, f"the weights differ by {error:.0e} from those without a cap")
    expect(abs(free["dice"] - capped["dice"]) < 1e-3, f"the Dice is {capped['dice']}, and {free['dice']} without a cap")
    return f"{len(_REMEDIES)} remedies in {len(report['attempts']) - 1} restarts; weights within {error:.0e}"


def cost(job):
    """Reported, never judged: the machine may be busy."""
    first, _ = job.results(job.run("cost"))
    units = {"step": "ms", "whole GPU": "MiB", "tensors at peak": "MiB", "process": "MiB"}
    return "; ".join(
        f"{name} {first['auto'][name] / stock:.2f}x ({first['auto'][name]:.1f} / {stock:.1f} {units[name]})"
        for name, stock in first["stock"].items()
    )


def _same_weights(job, report):
    first, second = job.results(report)
    expect(first["weights"] == second["weights"], "the ranks ended with different weights")
    return first, second


def _trained(job, report, model):
    _same_weights(job, report)
    expect(model.exists(), f"{model.name} was not written")
    stores = list(job.folder.rglob("ml*.db"))
    expect(len(stores) == 1, f"there are {len(stores)} MLflow databases")
    dice = _logged(stores[0], "val_mean_dice")
    expect(len(dice) == 2 and all(0 <= each <= 1 for each in dice), f"MLflow has the Dice {dice}")
    return f"2 epochs, same weights on both ranks, Dice {dice[-1]:.2f}"


def _logged(store, metric):
    """A metric's values by step, in a store that must hold one finished run."""
    with closing(sqlite3.connect(store)) as database:
        runs = [status for (status,) in database.execute("SELECT status FROM runs")]
        expect(runs == ["FINISHED"], f"MLflow's runs are {runs}")
        rows = database.execute("SELECT value FROM metrics WHERE key = ? ORDER BY step", [metric])
        return [value for (value,) in rows]


def _failure(job, report, cause, ranks):
    found = f"{report['cause'] or report['status']} on rank {report['rank']}: {report['evidence']}"
    expect((job.folder / "fault.json").exists(), f"before the fault, {found}")
    expect(report["cause"] == cause and report["rank"] in ranks, f"not {cause}, but {found}")
    expect(len(report["attempts"]) == 1, "it was restarted, though it would fail again")
    return report


def _hang(job, fault, ranks):
    report = _failure(job, job.run("faults", fault, hang_timeout=HANG_TIMEOUT), "hang", ranks)
    who = "no rank" if report["rank"] is None else f"rank {report['rank']}"
    seconds = time.time() - job.read("fault.json")["time"]
    return f"hang, {who} named; ended after {seconds:.0f} s with a timeout of {HANG_TIMEOUT}"


_REMEDIES = ("expandable_segments", "activations_in_ram", "samples", "windows", "validate_on_cpu")
_NO_AMP = "float32, since MONAI's AMP needs CUDA"
_BATCH_NORM = "a batch norm of our own over all_reduce"
# The faults come late, in case one leaves the GPU unusable. `doctor` then shows whether it did.
CHECKS = (
    Check("placement", placement, 45, "no CUDA contexts to count"),
    Check("graphs", graphs, 90),
    Check("sync_batch_norm", sync_batch_norm, 50, _BATCH_NORM),
    Check("launch_blocking", launch_blocking, 50, _BATCH_NORM),
    Check("steady_steps", steady_steps, 50, "no device to synchronise with"),
    Check("amp_resume", amp_resume, 90),
    Check("bundle", bundle, 80, _NO_AMP),
    Check("label", label, 80, _NO_AMP),
    Check("cost", cost, 70, "a small patch; resident memory"),
    Check("less_memory", less_memory, 150, "a device in host memory, with a cap"),
    Check("assertion", assertion, 45, "an IndexError"),
    Check("out_of_memory", out_of_memory, 45, "main memory"),
    Check("wedge", wedge, 60, "a busy loop, and a made-up NCCL status"),
    Check("slow_rank", slow_rank, 50),
    Check("doctor", doctor, 70),
)
