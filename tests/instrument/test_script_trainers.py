"""A script's trainers over several jobs, played in this process. `test_script.py` has real jobs."""

import random

import pytest
import torch
from ignite.engine import Events
from monai.data import DataLoader
from monai.engines import SupervisedTrainer

from monai_ddp_ext.instrument import script_trainers
from monai_ddp_ext.training.script_record import ScriptRecord
from monai_ddp_ext.variables import STATE_DIR
from tests.training.toy import Crash, numbered


def script(steps, crash_at=None):
    """Two folds, each with a random split, and each trained in two runs. Returns their weights."""
    random.seed(0)
    torch.manual_seed(0)
    weights = []

    def on_step(trainer, number):
        if (number, trainer.state.iteration) == crash_at:
            raise Crash
        steps.append((number, trainer.state.iteration))

    for fold in range(2):
        network, loader = torch.nn.Linear(2, 2), DataLoader(numbered(random.sample(range(100), 2)))
        optimizer = torch.optim.Adam(network.parameters())
        trainer = SupervisedTrainer("cpu", 2, loader, network, optimizer, torch.nn.MSELoss(), decollate=False)
        for number in (2 * fold, 2 * fold + 1):
            with (
                trainer.add_event_handler(Events.ITERATION_STARTED, on_step, number),
                script_trainers.saved(trainer, number),
            ):
                trainer.run()
        weights.append(network.weight.tolist())
    return weights


def test_runs_that_were_completed_are_loaded_and_not_trained_again(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "1")
    monkeypatch.setenv(STATE_DIR, str(tmp_path))
    monkeypatch.setattr(script_trainers, "_show_resumes", lambda: None)  # It would change later tests' logs.
    alone, steps = [], []
    ScriptRecord(0).write(tmp_path)
    expected = script(alone)

    ScriptRecord(0).write(tmp_path)  # A new script, which must not take the last one's runs for its own.
    for crash_at in ((1, 3), (3, 3)):
        with pytest.raises(Crash):
            script(steps, crash_at)
    assert script(steps) == expected and steps == alone and len(steps) == 16
