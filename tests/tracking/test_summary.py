"""Repeated findings are summed up, and hide no other."""

import json

from click.testing import CliRunner

from monai_ddp_ext.cli import main
from monai_ddp_ext.tracking.prepare import repair_and_log
from tests.tracking.stores import LATE, age


def mlflow(*words):
    return CliRunner().invoke(main, ["mlflow", *map(str, words)], catch_exceptions=False).stdout


def test_a_moved_store_takes_a_few_lines(store, caplog):
    for number in range(40):
        store.add_run(f"{number:032x}")
    store.log(f"{LATE}")
    store.move()
    age(store.root)
    assert len(json.loads(mlflow("check", "--json", store.root))["damage"]) == 44
    for command in ("check", "repair"):
        text = mlflow(command, store.root)
        assert "and 40 more like these, in 40 files" in text and "metrics/loss:6: the last line" in text
        assert "44 problems in 44 files" in text and len(text.splitlines()) == 9
    assert len(mlflow("restore", store.root).splitlines()) == 12
    repair_and_log(store.root)
    assert "metrics/loss:6" in caplog.text and len(caplog.text.splitlines()) == 6


def test_every_experiment_that_is_out_of_reach_is_named(store, tmp_path):
    for number in range(10, 20):
        (store.root / str(number)).symlink_to(tmp_path / "disk" / str(number))
    text = mlflow("check", store.root)
    assert all(f"{number}: a link" in text for number in range(10, 20))
    assert "monai-ddp mlflow repair" not in text  # which could do nothing
