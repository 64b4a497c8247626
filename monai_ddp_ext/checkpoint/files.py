"""The folder of checkpoints that a training resumes from. `docs/formats.md` describes the format."""

import json
import logging
import shutil
import zipfile
from pathlib import Path
from typing import Any

from monai_ddp_ext.atomic import PARTIAL_SUFFIX, replacing, write_json
from monai_ddp_ext.errors import UsageError

logger = logging.getLogger(__name__)

FORMAT = 2
KEPT = 2


def check_format(content: dict[str, Any], path: Path) -> None:
    if content["format"] > FORMAT:
        raise UsageError(
            f"{path} has format {content['format']}, written by a newer monai-ddp-ext; this one reads up to {FORMAT}. "
            "Upgrade it, or move that folder away to train from the start."
        )


def save_whole(content: Any, path: Path) -> None:
    import torch  # Here, since the parent process retires checkpoints without it.

    # Through a Python file, because torch's own writer reports a full disk as "unexpected pos".
    with path.open("wb") as file:
        torch.save(content, file)


def is_whole(path: Path) -> bool:
    """Whether a file from `torch.save` matches its checksums, which `torch.load` does not test."""
    with path.open("rb") as file:
        try:
            return zipfile.ZipFile(file).testzip() is None
        except Exception:  # A damaged directory makes zipfile fail in many ways.
            return False


def set_aside(path: Path) -> Path:
    """Rename a damaged file out of the way, keeping its bytes."""
    return path.replace(path.with_name(f"{path.name}.damaged-{path.stat().st_mtime_ns}"))


def set_aside_if_torn(model: Path) -> None:
    """The stock saver writes in place, and a model that it left half written would stop every later training."""
    if model.exists() and not zipfile.is_zipfile(model):
        with model.open("rb") as file:
            begins_as_zip = b"PK".startswith(file.read(2))  # torch's older format is no zip file, and is fine.
        if begins_as_zip:
            logger.warning("%s was cut short by a crash, and is kept as %s.", model, set_aside(model).name)


class Checkpoints:
    """The last checkpoints of one training, and its savers' scores, in `state_dir/resume`."""

    def __init__(self, state_dir: Path) -> None:
        self.folder = state_dir / "resume"

    def save(self, epochs_done: int, step: int, content: dict[str, Any]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / f"epoch_{epochs_done:06d}{f'_step_{step:09d}' * bool(step)}.pt"
        with replacing(path) as partial:
            save_whole({"format": FORMAT, **content}, partial)
        files = self.files()
        own = files.index(path)  # On more workers, an epoch has fewer steps, so an older file may sort before it.
        # In mid-epoch this runs beside the training, where a saver may be writing its metadata.
        cut_short = () if step else self.folder.glob(f".*{PARTIAL_SUFFIX}")
        for stale in (*files[:own], *files[own + KEPT :], *cut_short):
            stale.unlink()

    def files(self) -> list[Path]:
        """Newest first."""
        return sorted(self.folder.glob("epoch_*.pt"), reverse=True)

    def latest(self) -> dict[str, Any] | None:
        """The newest checkpoint that is whole."""
        import torch

        for path in self.files():
            if is_whole(path):
                content: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=False)
                check_format(content, path)
                return content
            logger.warning("The checkpoint %s is damaged, and is kept as %s.", path, set_aside(path).name)
        return None

    def metadata(self, name: str) -> dict[str, Any]:
        """What `write_metadata` stored under this name; empty if nothing readable is there."""
        path = self.folder / f"{name}.json"
        try:
            content: dict[str, Any] = json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError):
            return {}
        check_format(content, path)
        return content

    def write_metadata(self, name: str, content: dict[str, Any]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_json(self.folder / f"{name}.json", {"format": FORMAT, **content})

    def retire(self, is_complete: bool) -> None:
        """Make room for another training. An unfinished one's checkpoints move to `resume.previous`."""
        if not self.folder.exists():
            return
        aside = self.folder.with_name("resume.finished" if is_complete else "resume.previous")
        shutil.rmtree(aside, ignore_errors=True)
        self.folder.replace(aside)  # In one step, so that no half of it is ever taken for a training to resume.
        shutil.rmtree(self.folder.with_name("resume.finished"), ignore_errors=True)
