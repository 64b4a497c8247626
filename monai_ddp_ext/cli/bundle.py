"""`monai-ddp bundle`."""

import logging
from pathlib import Path

import click

from monai_ddp_ext.bundle import OVERLAY
from monai_ddp_ext.cli.closing import REQUEUE_HELP, close


@click.group()
def command() -> None:
    """Train or evaluate a MONAI bundle, unedited, on several GPUs."""


@command.command()
def overlay() -> None:
    """Print the path of the config to list after a bundle's own."""
    click.echo(OVERLAY)


@command.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help", "-h"]})
@click.option("--workers", metavar="N|auto", help="Workers. Without GPUs, they use the CPU. [default: one per GPU]")
@click.option("--gpus", metavar="LIST", help="GPUs to use, such as 2,3, counted within CUDA_VISIBLE_DEVICES; all; cpu.")
@click.option("--mode", metavar="MODE", help="auto, or torch's default, find_unused or static_graph. [default: auto]")
@click.option("--store", metavar="repair|check|off", help="What to do with a damaged MLflow store. [default: repair]")
@click.option("--resume", metavar="auto|never", help="Continue the same unfinished training. [default: auto]")
@click.option("--cases", metavar="stop|skip|off", help="Stop at a bad case, or leave it out. [default: stop]")
@click.option(
    "--checkpoint-every", "--checkpoint_every", metavar="S|auto|epoch", help="Saves within an epoch. [default: auto]"
)
@click.option("--memory", metavar="auto|split|off", help="What may change when memory runs out. [default: auto]")
@click.option("--max-restarts", "--max_restarts", metavar="N", help="After a failure that may pass. [default: 2]")
@click.option("--hang-timeout", "--hang_timeout", metavar="S|auto|off", help="End a job that does nothing for so long.")
@click.option(
    "--state-dir",
    "--state_dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Folder for report.json and checkpoints. [default: OUTPUT_DIR/ddp_ext]",
)
@click.option("--requeue", "requeues", is_flag=True, help=REQUEUE_HELP)
@click.option("--json", "as_json", is_flag=True, help="Print the report as the last line of stdout.")
@click.argument("words", metavar="[RUN_ID] --config_file FILES [--KEY VALUE]...", nargs=-1, type=click.UNPROCESSED)
def run(
    words: tuple[str, ...],
    gpus: str | None,
    state_dir: Path | None,
    as_json: bool,
    requeues: bool,
    **settings: str | None,
) -> None:
    """Train as `python -m monai.bundle run` does, supervised, and continue an unfinished training.

    A config that only evaluates has its cases divided among the workers. Every other argument is MONAI's; put `--`
    before an override that has the name of an option below. The exit code is 0 only if the bundle ran to its end.
    """
    from monai_ddp_ext.bundle.arguments import Arguments
    from monai_ddp_ext.bundle.training import BundleTraining
    from monai_ddp_ext.devices import choose, inventory
    from monai_ddp_ext.launch import requeue

    logging.basicConfig(format="%(message)s", level=logging.INFO)
    given = {name.replace("_", "-"): value for name, value in settings.items() if value is not None}
    training = BundleTraining.plan(Arguments.from_words(words), given, state_dir, may_evaluate=True)
    if requeues:
        requeue.check(training.options.resume)
    placement = choose(inventory(), gpus=gpus or training.named_device(), workers=training.options.workers)
    report = training.run(placement, elsewhere="give another --state-dir")
    close(report, as_json, requeues)
