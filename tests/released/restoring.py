"""Putting the released files where a test needs them."""

import json
import shutil

from tests.released.make_files import FILES, MADE_IN


def copy(name, target):
    return shutil.copytree(FILES / name, target, dirs_exist_ok=True)


def read(name):
    return json.loads((FILES / f"{name}.json").read_text())


def rewrite_paths(path, made_in, folder):
    """For a file that says where others are: as though it had been written in `folder`."""
    text = path.read_text()
    assert str(MADE_IN / made_in) in text
    path.write_text(text.replace(str(MADE_IN / made_in), str(folder)))
