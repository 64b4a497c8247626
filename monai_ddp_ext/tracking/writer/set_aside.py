"""The items of a run that its store will never take. They are kept beside the spools until the user deletes them."""

import json
import logging
import os
import shutil
import zlib
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from monai_ddp_ext.atomic import replacing
from monai_ddp_ext.redaction import without_secrets
from monai_ddp_ext.tracking.filestore.findings import printable
from monai_ddp_ext.tracking.writer.spool import Batch, Spool, is_temporary, now, user_home

logger = logging.getLogger(__name__)

FORMAT = 1
TAG = "monai_ddp.set_aside"
_FOLDER, _ITEMS = "set-aside", "items.jsonl"
_MAX_TAG, _MAX_NAME = 5000, 200


@lru_cache(maxsize=4096)
def item_name(kind: str, name: str) -> str:
    return f"{kind} '{shortened(printable(name), _MAX_NAME)}'"


def shortened(name: str, length: int) -> str:
    """The checksum keeps apart two names that begin alike."""
    return name if len(name) <= length else f"{name[: length - 9]}~{zlib.crc32(name.encode()):08x}"


class SetAside:
    """One run's folder: `items.jsonl` with a line for each item, and a copy of each file."""

    def __init__(self, spool: Spool) -> None:
        self.folder: Path | None = None
        self.reasons: dict[str, str] = {}  # by the item's name
        self._spool = spool

    def add(self, name: str, reason: str, content: Batch, file: Path | None = None) -> None:
        """Raises OSError if no disk takes it. The item must then stay in the spool."""
        header = self._spool.header
        record = {"format": FORMAT, "item": name, "reason": reason, "time": now(), "store": without_secrets(header.uri)}
        record |= {"experiment": header.experiment, "run_name": header.name, "run_id": header.run_id}
        record |= {kind: items for kind, items in vars(content).items() if items}
        *preferred, last = self._folders()
        for folder in preferred:
            with suppress(OSError):
                self._write(folder, record, file)
                break
        else:
            self._write(last, record, file)
        if name not in self.reasons:
            self.reasons[name] = reason
            message = "MLflow run '%s' goes on without its %s (%s). That is set aside in %s."
            logger.warning(
                message, shortened(printable(header.name), _MAX_NAME), name, printable(reason.rstrip(".")), self.folder
            )

    def tag(self, stored: str) -> str:
        """The names, one a line, after those that the run's tag has from an earlier process."""
        names = (name.encode("ascii", "backslashreplace").decode() for name in self.reasons)
        return "\n".join(dict.fromkeys([*stored.splitlines(), *names]))[:_MAX_TAG]

    def _folders(self) -> list[Path]:
        own = self._spool.folder
        homes = [own.parent] if own and not is_temporary(own) else []
        return [home / _FOLDER / self._spool.header.token for home in (*homes, user_home())]

    def _write(self, folder: Path, record: dict[str, object], file: Path | None) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if file:  # The training may overwrite the original.
            (folder / "files").mkdir(exist_ok=True)
            with replacing(folder / "files" / file.name) as partial:
                shutil.copyfile(file, partial)
        with (folder / _ITEMS).open("ab+") as items:
            items.seek(max(items.tell() - 1, 0))
            is_cut = items.read(1) not in (b"", b"\n")  # by a full disk; that item was kept, and is written again
            items.write(b"\n" * is_cut + json.dumps(record).encode() + b"\n")
            items.flush()
            os.fsync(items.fileno())
        self.folder = folder
