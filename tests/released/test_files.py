"""What commit c1ad97a wrote still opens."""

import json

import pytest
import torch
from click.testing import CliRunner
from ignite.engine import Engine

from monai_ddp_ext import AutoDDP
from monai_ddp_ext.checkpoint.position import ResumableBatches
from monai_ddp_ext.cli import main
from monai_ddp_ext.demo.history import read_runs
from monai_ddp_ext.handlers import MLFlowHandler
from monai_ddp_ext.tracking import restore_store
from monai_ddp_ext.training.checkpointer import Checkpointer
from tests.released import plain
from tests.released.restoring import FILES, copy, read, rewrite_paths


def test_an_unfinished_training_ends_as_an_unbroken_one_did(tmp_path, monkeypatch):
    # That release seeded each epoch, and not each step and batch, so it drew other numbers from the same seed.
    monkeypatch.setattr(Checkpointer, "before_step", lambda _: None)
    monkeypatch.setattr(ResumableBatches, "of", lambda _: None)
    epochs, weights = plain.train(copy("handler_unfinished", tmp_path))
    assert epochs == [3, 4]
    assert weights == pytest.approx(read("unbroken_weights"), abs=1e-5)  # Another CPU may round differently.


@pytest.mark.parametrize("change", [{"learning_rate": 0.2}, {"first_case": 8}])
def test_a_different_training_does_not_resume_from_it(tmp_path, change):
    assert plain.train(copy("handler_unfinished", tmp_path / "used"), **change) == plain.train(
        tmp_path / "new", **change
    )


def test_after_a_finished_training_the_next_starts_anew(tmp_path):
    epochs, _ = plain.train(copy("handler_finished", tmp_path))
    assert epochs == [1, 2, 3, 4]
    assert not (tmp_path / "resume.previous").exists(), "that is for an unfinished training"


def test_a_pickled_auto_ddp_knows_its_steps_and_trains_on():
    with plain.group_of_one():
        network = torch.load(FILES / "auto_ddp.pt", weights_only=False)
        assert type(network) is AutoDDP
        assert network.decision.unused == ("spare.weight", "spare.bias")
        plain.step(network)
        assert network.decision.unused == ("spare.weight", "spare.bias")
    assert network.module.used.weight.tolist() == [[0.5, 0.5]]


def test_the_next_training_delivers_a_spool(tmp_path):
    (header,) = copy("spooled", tmp_path).glob("mlflow.db.spool/*/run.json")
    rewrite_paths(header, "spooled", tmp_path)
    uri, engine = f"sqlite:///{tmp_path / 'mlflow.db'}", Engine(lambda *_: [1.0])
    MLFlowHandler(uri, run_name="next", close_on_complete=True).attach(engine)
    engine.run(range(1))
    runs = {run.name: (run.status, run.curves) for run in read_runs(uri)}
    assert runs["undelivered"] == ("FINISHED", {"Loss": [(1, 0.25), (2, 0.5), (3, 0.75)]})
    assert not header.exists()


def test_a_repair_is_undone_from_its_quarantine(tmp_path):
    store = copy("repaired", tmp_path) / "store"
    (metric,) = store.glob("*/*/metrics/train_mean_dice")
    assert metric.read_bytes() != (FILES / "damaged_metric").read_bytes()
    assert restore_store(store).restored == [metric.relative_to(store).as_posix()]
    assert metric.read_bytes() == (FILES / "damaged_metric").read_bytes()


def test_explain_reads_a_report():
    result = CliRunner().invoke(main, ["explain", "--json", str(FILES / "run" / "report.json")])
    assert result.exit_code == 0, result.output
    found = json.loads(result.output)
    assert (found["cause"], found["rank"]) == ("exception", 1)
    assert found["evidence"].startswith("KeyError: 'label'")
    assert found["remedy"] == read("run/report")["remedy"]
