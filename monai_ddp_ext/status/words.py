"""A status in words, for the command and the page alike."""

import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any

Status = Mapping[str, Any]

_PHASES = {"start": "starting", "train": "training", "validate": "validating", "save": "saving", "done": "finishing"}
_LOST = "Its supervisor is gone, and left no report: it was killed, or its machine went down. Start it again to go on."
WORKER_COLUMNS = ("Worker", "Host", "Device", "Doing", "Step time", "Waiting for data", "RAM", "GPU memory")


def duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{minutes} min" if minutes < 100 else f"{minutes // 60} h {minutes % 60} min"


def clock(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment).astimezone():%Y-%m-%d %H:%M:%S %Z}"


def headline(status: Status) -> str:
    if status["status"] == "running":
        return f"running ({_PHASES.get(status['phase'], status['phase'])})"
    return str(status["status"])


def position(status: Status) -> str | None:
    if not status["epoch"]:
        return None
    epochs, steps = (f" of {status[name]}" * bool(status[name]) for name in ("epochs", "steps"))
    return f"epoch {status['epoch']}{epochs}, step {status['step']}{steps}"


def facts(status: Status) -> dict[str, str]:
    """By their headings. Those that are not known are left out."""
    score, saved, left = status["score"], status["checkpoint"], status["seconds_left"]
    found = {
        "Progress": position(status),
        "Time left": None if left is None else f"about {duration(left)}",
        "Last score": score and f"{score['name']} {score['last']:.4g}",
        "Best score": score and f"{score['best']:.4g} in epoch {score['best_epoch']}",
        "Last checkpoint": saved and f"{saved['where']}, at {clock(saved['time'])}",
        "Started": clock(status["started"]),
        "Last heard of": f"{duration(time.time() - status['updated'])} ago" if status["status"] == "lost" else None,
    }
    return {heading: text for heading, text in found.items() if text}


def failure(status: Status) -> list[str]:
    """What happened, then the evidence and the remedy."""
    if status["status"] == "lost":
        return [_LOST]
    if not (found := status["failure"]):
        return []
    who = "" if found["rank"] is None else f" on worker {found['rank']}"
    what = f"Training failed{who}: {found['summary']}." if status["status"] == "failed" else "Training was stopped."
    return [what, found["evidence"] or "", found["remedy"] or ""]


def lists(status: Status) -> dict[str, list[str]]:
    restarts = [
        f"{each['summary']} ({each['cause']}{'' if each['rank'] is None else ', worker ' + str(each['rank'])})"
        for each in status["restarts"]
    ]
    found = {
        "Advice": status["advice"],
        "Restarts": restarts,
        "Cases left out": [f"{each['file']}: {each['reason']}" for each in status["skipped"]],
        "Changed to fit in memory": status["memory"],
        "Warnings": status["warnings"],
    }
    return {heading: _at_most(items, 20) for heading, items in found.items() if items}


def worker_rows(status: Status) -> list[tuple[str, ...]]:
    def row(worker: Status) -> tuple[str, ...]:
        step, data, is_running = worker["step_seconds"], worker["data_seconds"], status["status"] == "running"
        times = f"{step:.3g} s" if step else "-", f"{min(data / step, 1):.0%}" if data else "-"
        memory = (f"{worker[name] / 2**30:.1f} GiB" if worker[name] else "-" for name in ("memory", "gpu_memory"))
        doing = str(_PHASES.get(worker["phase"], worker["phase"])) if is_running else "-"
        return str(worker["rank"]), worker["host"], worker["device"] or "-", doing, *times, *memory

    return list(map(row, status["workers"]))


def _at_most(items: list[str], count: int) -> list[str]:
    return items[:count] + [f"and {len(items) - count} more"] * (len(items) > count)
