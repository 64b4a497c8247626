"""`monai-ddp run`: torchrun, supervised."""

import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from monai_ddp_ext.cli.closing import REQUEUE_HELP, close
from monai_ddp_ext.errors import UsageError

if TYPE_CHECKING:
    from monai_ddp_ext.devices import Placement

# torchrun's flags that go to elastic as they are, with the name of their value (None for a switch).
ELASTIC_FLAGS: dict[str, tuple[str | None, str]] = {
    "nnodes": ("N|MIN:MAX", "Number of nodes."),
    "node-rank": ("N", "This node's number, with --master-addr."),
    "master-addr": ("HOST", "Address of node 0."),
    "master-port": ("PORT", "Port on node 0. One node needs none: a free one is chosen."),
    "rdzv-backend": ("NAME", "Rendezvous back end: static or c10d."),
    "rdzv-endpoint": ("HOST:PORT", "The rendezvous endpoint."),
    "rdzv-id": ("ID", "The job's name, the same on every node."),
    "rdzv-conf": ("KEY=VALUE,...", "More rendezvous settings."),
    "standalone": (None, "One node, on a free port. This is the default."),
    "local-addr": ("HOST", "This node's address, as the others reach it."),
    "log-dir": ("DIR", "Folder for the workers' log files."),
    "redirects": ("0-3", "Send stdout (1), stderr (2) or both (3) to the log files."),
    "tee": ("0-3", "As --redirects, and to the console too."),
    "local-ranks-filter": ("N,...", "Show only these workers' output."),
    "virtual-local-rank": (None, ""),
    **dict.fromkeys(("role", "monitor-interval", "start-method", "event-log-handler"), ("TEXT", "")),
    **dict.fromkeys(("log-line-prefix-template", "logs-specs", "numa-binding"), ("TEXT", "")),
    **dict.fromkeys(("duplicate-stdout-filters", "duplicate-stderr-filters"), ("TEXT", "")),
}
_SHORT = {"redirects": "-r", "tee": "-t"}
_TORCHRUNS_FLAGS = [*ELASTIC_FLAGS, "nproc-per-node", "max-restarts", "module", "no-python", "run-path", "help"]
_TORCHRUNS_FLAGS += ["signals-to-handle", "shutdown-timeout"]
_SETTINGS = ["hang-timeout", "store", "cases", "checkpoint-every", "memory", "mode", "resume"]
_OWN_FLAGS = [*_SETTINGS, "gpus", "state-dir", "requeue", "json"]


def _spelt_out(flag: str) -> str:
    """torchrun takes `_` for `-`, and any unambiguous beginning, such as --nproc. Ours must not spoil one."""
    if len(flag) == 1:
        return flag
    flag = flag.replace("_", "-")
    theirs, ours = ([name for name in names if name.startswith(flag)] for names in (_TORCHRUNS_FLAGS, _OWN_FLAGS))
    fitting = theirs or ours
    return fitting[0] if len(fitting) == 1 else flag


def _elastic_options(function: Callable[..., None]) -> Callable[..., None]:
    for name, (value, text) in reversed(ELASTIC_FLAGS.items()):
        names = filter(None, (f"--{name}", _SHORT.get(name)))
        function = click.option(*names, is_flag=value is None, metavar=value, help=text, hidden=not text)(function)
    return function


@click.command(
    context_settings={"allow_interspersed_args": False, "token_normalize_func": _spelt_out, "auto_envvar_prefix": "PET"}
)
@click.option("--nproc-per-node", metavar="N|gpu|cpu|auto", help="Workers on this node. [default: 1, or all of --gpus]")
@click.option("--gpus", metavar="LIST", help="GPUs to use, such as 2,3, counted within CUDA_VISIBLE_DEVICES; all; cpu.")
@click.option("--max-restarts", default="0", metavar="N", help="Restarts after a failure that may pass. [default: 0]")
@click.option("--hang-timeout", default="auto", metavar="S|auto|off", help="End a job that does nothing for so long.")
@click.option("--store", default="repair", metavar="repair|check|off", help="Whether MLFlowHandler repairs a store.")
@click.option("--cases", default="stop", metavar="stop|skip|off", help="Stop at a bad case, or leave it out.")
@click.option("--checkpoint-every", default="auto", metavar="S|auto|epoch", help="How often a resumable script saves.")
@click.option("--memory", default="auto", metavar="auto|split|off", help="What may change when memory runs out.")
@click.option("--mode", metavar="MODE", help="Make the script's DDP an AutoDDP: auto, or one of torch's modes.")
@click.option("--resume", metavar="auto|never", help="Save the script's MONAI trainers; with auto, continue them.")
@click.option("--requeue", is_flag=True, help=REQUEUE_HELP)
@click.option("--state-dir", type=click.Path(file_okay=False, path_type=Path), help="For report.json and checkpoints.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as the last line of stdout.")
@click.option("-m", "--module", is_flag=True, help="SCRIPT is a module, as with python -m.")
@click.option("--no-python", is_flag=True, help="SCRIPT is a program of its own.")
@click.option("--run-path", is_flag=True, hidden=True)
@click.option("--signals-to-handle", default="SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1", metavar="LIST", hidden=True)
@click.option(
    "--shutdown-timeout",
    type=click.FloatRange(min=0),
    default=10,
    envvar=["PET_SHUTDOWN_TIMEOUT", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"],
    metavar="S",
    help="Time that workers get to end after Ctrl-C or SIGTERM. [default: 10]",
)
@_elastic_options
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(script: str, arguments: tuple[str, ...], **options: Any) -> None:
    """Run a training script as torchrun does, and say why if it fails or hangs.

    Every flag of torchrun is accepted. The exit code is 0 only if the training finished.
    """
    from monai_ddp_ext.instrument.script import ScriptFlags
    from monai_ddp_ext.launch import requeue
    from monai_ddp_ext.options import parse_options
    from monai_ddp_ext.training.run import Training, run_training

    is_program = options["no_python"] and not options["run_path"]
    if is_program and options["module"]:
        raise UsageError("--no-python and --module exclude each other. Leave one out.")
    if is_program and not shutil.which(script):
        raise UsageError(f"{script} is not a program that can be run. Check its path and its permissions.")
    settings = {name: options[name.replace("-", "_")] for name in ("max-restarts", *_SETTINGS)}
    parsed = parse_options({name: value for name, value in settings.items() if value is not None}, prefix="--")
    _check_script_flags(options, is_program, parsed.resume)
    if options["requeue"]:
        requeue.check(parsed.resume)
    flags = ScriptFlags(options["mode"] and parsed.mode, saves=bool(options["resume"] and options["state_dir"]))
    job = {
        **flags.for_job(),
        "torchrun": [
            f"--{name}" if given is True else f"--{name}={given}"
            for name in ELASTIC_FLAGS
            if (given := options[name.replace("-", "_")])
        ],
        "python": not is_program,
        "show_spare_gpus": True,
        "stop_signals": options["signals_to_handle"].split(","),
        "stop_timeout": options["shutdown_timeout"],
    }
    training = Training(
        main=[*["-m"] * options["module"], script, *arguments],
        state_dir=options["state_dir"],
        options=parsed,
        placement=_place(options["nproc_per_node"], options["gpus"]),
        pipeline=[script],
        shares_state_dir=(options["nnodes"] or "1").strip() not in ("1", "1:1"),
        resumes_script=flags.saves,
        job=job,
    )
    logging.basicConfig(format="%(message)s")
    logging.getLogger("monai_ddp_ext").setLevel(logging.INFO)
    if options["requeue"] and not flags.saves:
        click.echo("Without --resume auto, only a script with a ResilienceHandler or Resumable is requeued.", err=True)
    report = run_training(training).report
    close(report, options["as_json"], options["requeue"], is_quiet=report.is_uneventful)


def _check_script_flags(options: dict[str, Any], is_program: bool, resume: str) -> None:
    if is_program and (given := [name for name in ("mode", "resume", "requeue") if options[name]]):
        raise UsageError(
            f"--{given[0]} acts inside the script's Python, so it cannot be used with --no-python. Give the Python "
            "script itself."
        )
    if options["resume"] and resume == "auto" and not options["state_dir"]:
        raise UsageError(
            "--resume auto needs a folder for the checkpoints. Add --state-dir DIR, and give the same one to continue."
        )


def _place(nproc: str | None, gpus: str | None) -> "Placement":
    from monai_ddp_ext.devices import choose, inventory

    found = inventory()
    word = (nproc or ("1" if gpus is None else "one each")).strip().lower()
    placement = choose(found, gpus=gpus)
    if word == "gpu" and not placement.gpus:
        raise UsageError(" ".join([*found.notes, "--nproc-per-node is gpu, but no GPU can be seen. Give a number."]))
    if word == "cpu" or (word == "auto" and not placement.gpus):
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return choose(found, gpus="cpu", workers=min(cores or 1, 256))
    if word in ("gpu", "auto", "one each"):
        return placement
    if not word.isdecimal():
        raise UsageError(f"--nproc-per-node cannot be '{nproc}'. Use a whole number, gpu, cpu or auto.")
    return choose(found, gpus=gpus, workers=word)
