"""What we keep for a template's restart: its optimizer, and its best model."""

import threading
from contextlib import ExitStack

import pytest
import torch
import yaml
from monai.optimizers import WarmupCosineSchedule

from monai_ddp_ext import patches
from monai_ddp_ext.atomic import replacing
from monai_ddp_ext.auto3dseg.best import BestModel
from monai_ddp_ext.auto3dseg.optimizers import Optimizers
from monai_ddp_ext.auto3dseg.snapshots import Snapshots

BEST, LARGE = "best_metric_model.pt", 2**30


@pytest.fixture
def new_process(monkeypatch):
    """Call it to take back the patches, as a restart does."""
    with ExitStack() as undo:

        def install(name, apply, *args):
            if apply is setattr:
                undo.callback(setattr, *args[:2], getattr(*args[:2]))
            if handle := apply(*args):
                undo.callback(handle.remove)

        monkeypatch.setattr(patches, "install", install)
        yield undo.close


def train(snapshots, until, size):
    """As segresnet does."""
    snapshot = snapshots.latest()
    optimizers = Optimizers(snapshot.state if snapshot else {}, continues=bool(snapshot))
    torch.manual_seed(0)
    scaler, network = torch.amp.GradScaler("cpu", growth_interval=2), torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(network.parameters(), 0.1)
    scheduler = WarmupCosineSchedule(optimizer, warmup_steps=2, t_total=6, warmup_multiplier=0.1)
    if snapshot:
        network.load_state_dict(torch.load(snapshot.weights)["state_dict"])
        scheduler.last_epoch = snapshot.epoch + 1
    for epoch in range(scheduler.last_epoch, until):
        optimizer.zero_grad()
        scaler.scale(network(torch.ones(2)).square().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        snapshots.save({"state_dict": network.state_dict(), "epoch": epoch}, size, optimizers.state)
        scheduler.step()
    for thread in threading.enumerate():
        if thread.name == "monai-ddp checkpoint":
            thread.join()
    return network.weight.tolist(), scaler.state_dict()


@pytest.mark.parametrize("size", [0, LARGE])
def test_the_optimizer_the_scaler_and_the_schedule_go_on(tmp_path, new_process, size):
    alone = train(Snapshots(tmp_path), 6, size)
    Snapshots(tmp_path).clear()
    new_process()
    train(Snapshots(tmp_path), 3, size)
    new_process()
    (tmp_path / "snapshot" / "optimizer_3.pt").write_text("a kill came before its weights")
    assert Snapshots(tmp_path).latest().epoch in ([0, 1, 2] if size else [2])
    assert train(Snapshots(tmp_path), 6, size) == alone
    assert len(list((tmp_path / "snapshot").iterdir())) == 2


def test_a_snapshot_that_is_damaged_or_cannot_be_written_stops_nothing(tmp_path, caplog):
    snapshots = Snapshots(tmp_path)
    snapshots.save({"epoch": 0}, 0, dict)
    (tmp_path / "snapshot" / "optimizer_0.pt").write_text("damaged")
    assert snapshots.latest() is None
    snapshots.save({"epoch": 1}, 0, dict)
    snapshots.save({"epoch": 2}, 0, lambda: {"optimizers": threading.Lock()})
    assert snapshots.latest() is None and "cannot be saved" in caplog.text


class Template:
    """Saves as swinunetr does. A model's bytes are its score."""

    def __init__(self, folder, new_process):
        self.folder, self._new_process = folder, new_process
        self.start(restarts=False)

    def start(self, restarts=True):
        self._new_process()
        self.best = BestModel(self.folder, self.folder)
        if restarts:
            self.best.restart([BEST])
        self.best.watch()

    def save(self, score, steps=3):
        """It is killed after that many steps. In the fourth, we have not seen the row."""
        self.best.before_save(BEST)
        if steps > 1:
            with replacing(self.folder / BEST) as partial:
                partial.write_text(str(score))
        if steps > 2:
            with (self.folder / "progress.yaml").open("a") as progress:
                row = [{"best_avg_dice_score": score}]
                yaml.dump(row, stream=progress) if steps == 3 else progress.write(yaml.dump(row))

    def on_disk(self):
        rows = yaml.safe_load((self.folder / "progress.yaml").read_text())
        return float((self.folder / BEST).read_text()), [row["best_avg_dice_score"] for row in rows]


@pytest.fixture
def template(tmp_path, new_process):
    return Template(tmp_path, new_process)


@pytest.mark.parametrize("has_journal", [True, False])
def test_a_worse_model_never_replaces_the_best(template, tmp_path, has_journal):
    (tmp_path / "progress.yaml").write_text("- best_avg_dice_score: 0.99\n")  # of an earlier training
    template.save(0.5)
    template.save(0.8)
    if not has_journal:
        (tmp_path / "best.json").unlink()
    for score in (0.6, 0.7):
        template.start()
        template.save(score)
        assert template.on_disk() == (0.8, [0.99, 0.5, 0.8])
    template.save(0.9)
    assert template.on_disk() == (0.9, [0.99, 0.5, 0.8, 0.9])
    assert {path.name for path in tmp_path.iterdir()} == {BEST, "best.json", "progress.yaml"}


@pytest.mark.parametrize("score", [0.6, 0.9])
@pytest.mark.parametrize("steps", [1, 2, 4])
@pytest.mark.parametrize("restarts", [True, False])
def test_the_score_is_the_models_whenever_the_kill_came(template, tmp_path, score, steps, restarts):
    template.save(0.8)
    template.start()
    template.save(score, steps)
    template.start() if restarts else BestModel(tmp_path, tmp_path).recover()
    assert template.on_disk() == ((0.9, [0.8, 0.9]) if (score, steps) == (0.9, 4) else (0.8, [0.8]))
    assert [path.read_text() for path in tmp_path.glob("*.unscored_*")] == [str(score)] * (steps == 2)


def test_a_first_model_without_a_row_does_not_inherit_a_score(template, tmp_path):
    (tmp_path / "progress.yaml").write_text("- best_avg_dice_score: 0.99\n")
    template.save(0.5, steps=2)
    template.start()
    assert template.on_disk() == (0.5, [0.99, -1])
    template.save(0.4)
    assert template.on_disk() == (0.4, [0.99, -1, 0.4])
    assert (tmp_path / "best_metric_model.before_restart_1.pt").read_text() == "0.5"


def test_a_training_that_was_not_restarted_is_left_alone(template, tmp_path):
    template.save(0.8)
    template.save(0.6)
    template.save(0.7, steps=2)
    BestModel(tmp_path, tmp_path).recover()
    assert template.on_disk() == (0.7, [0.8, 0.6])
