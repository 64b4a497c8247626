"""The store of versions, and `monai-ddp models`."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

from monai_ddp_ext import atomic
from monai_ddp_ext.cli import main
from monai_ddp_ext.label.wrapped import remember_wrapped
from monai_ddp_ext.publishing import store as storing
from monai_ddp_ext.publishing.catalog import restore_command
from monai_ddp_ext.publishing.restore import restore


@pytest.fixture
def app(lab):
    """Version 2 is served, 1 was, and 3 is held back."""
    for value in (0.5, 0.9, 0.1):
        lab.train(value)
    return lab.served.parents[1]


def models(*words):
    done = CliRunner().invoke(main, ["models", *map(str, words)], catch_exceptions=False)
    return done.exit_code, done.output


def test_list_imports_no_torch_and_follows_the_wrapper(app, tmp_path):
    (wrapper := tmp_path / "wrapper").mkdir()
    remember_wrapped(wrapper, app)
    code = "import sys; sys.modules['torch'] = None; from monai_ddp_ext.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "models", "list", wrapper, "--json"], capture_output=True)
    (model,) = json.loads(done.stdout)["models"]
    assert (model["model"], model["served"], model["best"]) == ("Net", 2, 2)
    assert model["versions"][2]["baseline"] == {"version": 2, "score": pytest.approx(0.9)}
    rows = models("list", app)[1].splitlines()
    assert rows[3].endswith("served, best") and rows[4].endswith("held back")


def test_restore_goes_back_and_forth_in_an_app_that_has_moved(app, lab):
    moved = shutil.copytree(app, app.with_name("moved"))
    for words, said in [((), "version 1, in place of version 2"), ((), "version 2,"), (("V3",), "version 3,")]:
        assert said in models("restore", moved, " net ", *words)[1]
    assert "already serves version 3" in models("restore", moved, "net", 3)[1]
    assert lab.value == 0.9


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("Nett",), "Did you mean 'Net'"),
        (("net", 7), "no version 7. Kept versions: 1, 2, 3."),
        (("net", "best"), "Give a number"),
        (("net", 1), "missing or damaged"),
    ],
)
def test_a_restore_that_cannot_be_done(app, lab, words, message):
    lab.store.path(lab.store.read().get(1)).write_text("cut")
    code, output = models("restore", app, *words)
    assert (code, lab.value) == (2, 0.9) and message in output


def test_an_app_without_versions(tmp_path):
    assert "has no model versions" in models("list", tmp_path)[1]
    assert models("restore", tmp_path, "net")[0] == models("list", tmp_path / "missing")[0] == 2


def test_a_nan_model_that_was_found_is_not_restored(lab):
    lab.put("nan")
    lab.train(0.5)
    assert "never served" in models("restore", lab.served.parent, "net", 1)[1]
    assert "No other version was served" in models("restore", lab.served.parent, "net")[1]


def test_two_files_of_one_model(app, lab):
    shutil.copytree(lab.store.folder, lab.served.with_name("other.pt.versions"))
    assert restore_command(lab.store).endswith(" model/net.pt")
    assert models("restore", app, "model/net.pt")[0] == 0


def test_a_users_file_is_kept_before_a_restore_replaces_it(app, lab):
    lab.put(0.7)
    assert "none of these" in models("list", app)[1]
    assert [version.number for version in restore(lab.store)] == [2, 4]
    restore(lab.store)
    assert lab.value == 0.7


def test_the_modification_time_changes_even_where_the_clock_does_not(app, lab):
    os.utime(lab.served, (cached := lab.served.stat().st_mtime + 100,) * 2)
    restore(lab.store)
    assert lab.served.stat().st_mtime >= cached + 2


@pytest.mark.parametrize("step", range(4))
def test_a_kill_at_any_rename_leaves_the_index_true(app, lab, monkeypatch, step):
    renames = []

    def replace_file(source, target):
        if len(renames) == step:
            raise KeyboardInterrupt
        renames.append(os.replace(source, target))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        for module in (atomic, storing):
            patch.setattr(module, "replace_file", replace_file)
        restore(lab.store, 3)
    assert (lab.value, lab.store.read().history[-1]) == ((0.1, 3) if step == 3 else (0.9, 2))
    restore(lab.store, 1)
    assert lab.numbers == [1, 2, 3] and not any(version.pinned for version in lab.store.read().versions)


def test_a_damaged_index_loses_no_model(app, lab):
    (lab.store.folder / "index.json").write_text("{")
    assert "held back" in lab.train(0.2)
    assert lab.numbers == [1, 2, 3, 4]
    (lab.store.folder / "index.json").write_text('{"format": 2}')
    assert "newer monai-ddp-ext" in models("list", app)[1]
