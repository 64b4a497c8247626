"""The kit's result, as Markdown for a bug report."""

import getpass
import os
import platform
import re
import socket
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

_MAX_FIGURES = 240


@dataclass(frozen=True)
class Row:
    check: str
    result: str  # "ok", "FAILED", "skipped" or "NOT RUN"
    seconds: float
    figures: str
    stand_in: str = ""

    def __str__(self):
        figures = anonymous(" ".join(self.figures.split()))[:_MAX_FIGURES].replace("|", "/")
        note = f" [stand-in: {self.stand_in}]" if self.stand_in else ""
        return f"| {self.check:15} | {self.result:7} | {self.seconds:7.0f} | {figures}{note} |"


def anonymous(text):
    """Without folders, addresses, and the names of this host and user, which errors may quote."""
    text = re.sub(r"(?<![\w/])/(?:[^\s/]+/)+", "", text)
    text = re.sub(r"\b\d{1,3}(?:\.\d{1,3}){3}\b", "ADDRESS", text)
    host = socket.gethostname()
    names = {host: "HOST", host.partition(".")[0]: "HOST"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "USER"
    for name in filter(None, names):
        text = re.sub(rf"\b{re.escape(name)}\b", names[name], text)
    return text


def table(machine, rows, seconds):
    gpus = Counter(f"{gpu['name']} ({gpu['gib']} GiB)" for gpu in machine["gpus"])
    ranks = {
        0: "REHEARSAL: the CPU stood in for the GPU, and gloo for NCCL, in every row. Nothing ran on a GPU",
        1: "two NCCL ranks share one GPU over loopback, so step times say little about real links",
    }.get(len(machine["gpus"]), "two NCCL ranks, on GPUs 1 and 0")
    facts = {
        "ranks": ranks,
        "GPUs": ", ".join(f"{count} x {name}" for name, count in gpus.items()) or "none",
        "driver": machine["driver"],
        "system": f"{platform.system()} {platform.release()}, {platform.machine()}, {os.cpu_count()} cores",
        "versions": ", ".join(f"{name} {version}" for name, version in machine["versions"].items()),
    }
    counts = ", ".join(f"{count} {result}" for result, count in Counter(row.result for row in rows).items())
    lines = ["| Check           | Result  | Seconds | Figures |", "|-----------------|---------|--------:|---|"]
    lines += [f"| {name:15} | {'':7} | {'':7} | {fact} |" for name, fact in facts.items()]
    return "\n".join([*lines, *map(str, rows), str(Row("all", "ok" if passed(rows) else "FAILED", seconds, counts))])


def passed(rows):
    return all(row.result in ("ok", "skipped") for row in rows)
