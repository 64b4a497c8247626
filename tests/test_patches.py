"""The table of process-wide patches agrees with the source and with the tests."""

import ast
from pathlib import Path

import pytest

from monai_ddp_ext import patches

PACKAGE = Path(patches.__file__).parent
SOURCES = {file.relative_to(PACKAGE).as_posix(): ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py")}
LIBRARIES = {"builtins", "ignite", "mlflow", "monai", "monailabel", "torch"}


def installed_names(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(ast.Name("patches"), "install"), [name, *_]):
                yield ast.literal_eval(name)


def direct_patches(tree):
    """Assignments to an attribute of anything that is imported from a library."""
    imported = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                if (getattr(node, "module", None) or alias.name).partition(".")[0] in LIBRARIES:
                    imported.add(alias.asname or alias.name.partition(".")[0])
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(owner, _, ast.Store()) | ast.Call(ast.Name("setattr"), [owner, *_]):
                if ast.unparse(owner).partition(".")[0] in imported:
                    yield ast.unparse(node)


def test_the_table_lists_exactly_the_patches_that_are_installed():
    assert {name for tree in SOURCES.values() for name in installed_names(tree)} == set(patches.PATCHES)


def test_no_library_is_patched_directly():
    assert {file for file, tree in SOURCES.items() if any(direct_patches(tree))} == set()


@pytest.mark.parametrize("name", patches.PATCHES)
def test_each_patch_names_a_test_that_exists(name):
    file, test = patches.PATCHES[name].test.split("::")
    assert f"\ndef {test}(" in (Path(__file__).parent / file).read_text()


def test_an_unlisted_patch_is_refused_before_it_is_applied():
    applied = []
    with pytest.raises(LookupError, match="'unlisted' is not in PATCHES"):
        patches.install("unlisted", applied.append, 1)
    assert not applied
