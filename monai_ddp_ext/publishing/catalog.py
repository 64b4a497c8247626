"""Finding an app's models by their folders of versions, and the command that names one."""

import os
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from monai_ddp_ext.compat.system import IS_WINDOWS
from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.options import clean, suggest
from monai_ddp_ext.publishing.store import SUFFIX, ModelStore

_DEPTH = 5  # A bundle's are in model/BUNDLE/models/.
_LARGE = (".", "mlruns", "events_", "cache")


def find_models(*folders: Path) -> dict[str, ModelStore]:
    """By the model's name; or by the served file's path, where two share a name, as DeepEdit's networks do."""
    found = {store.folder.resolve(): (folder, store) for folder in folders for store in _stores(folder, _DEPTH)}
    named = [(store.read().model or store.served.stem, folder, store) for folder, store in found.values()]
    names = [clean(name) for name, _, _ in named]
    models = {}
    for name, folder, store in named:
        path = store.served.relative_to(folder).as_posix()
        models[name if names.count(clean(name)) == 1 else str(store.served) if path in models else path] = store
    return dict(sorted(models.items()))


def _stores(folder: Path, depth: int) -> Iterator[ModelStore]:
    with suppress(OSError), os.scandir(folder) as entries:
        for name in sorted(entry.name for entry in entries if entry.is_dir()):
            if name.endswith(SUFFIX) and name != SUFFIX:
                store = ModelStore(folder / name.removesuffix(SUFFIX))
                if (store.folder / "lock").exists() or any(store.folder.glob("*.pt")):
                    yield store
            elif depth > 1 and not (name.startswith(_LARGE) and not (folder / name / "configs").is_dir()):
                yield from _stores(folder / name, depth - 1)


def choose_model(models: dict[str, ModelStore], typed: str) -> str:
    if matches := [name for name in models if clean(name) == clean(typed.replace("\\", "/"))]:
        return matches[0]
    raise UsageError(
        f"There are no versions of a model '{typed}'.{suggest(typed.strip(), models)} "
        f"Models with versions: {', '.join(models)}."
    )


def restore_command(store: ModelStore) -> str:
    """Without the version. It names the app, or else the served file's own folder."""
    apps = [folder for folder in store.served.parents[:_DEPTH] if (folder / "main.py").is_file()]
    for folder in (*apps[:1], store.served.parent):
        for name, found in find_models(folder).items():
            if found.folder.resolve() == store.folder.resolve():
                return quoted("monai-ddp", "models", "restore", str(folder), name)
    return "monai-ddp models restore APP MODEL"


def quoted(*words: str) -> str:
    return subprocess.list2cmdline(words) if IS_WINDOWS else shlex.join(words)
