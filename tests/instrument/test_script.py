"""`monai-ddp run --mode` and `--resume` on scripts that know nothing of us."""

import json
import shutil
from pathlib import Path

import pytest

from tests.launch.commands import running
from tests.launch.conftest import write_script

pytestmark = pytest.mark.end_to_end

FOLDS = Path(__file__).with_name("folds.py")

UNUSED = """
    import copy, pickle
    from torch.nn.parallel import DistributedDataParallel
    network = torch.nn.Linear(1, 1)
    network.spare = torch.nn.Parameter(torch.ones(1))
    model = DistributedDataParallel(network)
    for step in range(3):
        model.zero_grad()
        model(torch.tensor([rank + 1.0])).backward()
    assert network.weight.grad.item() == 1.5 and isinstance(model, DistributedDataParallel)
    assert type(pickle.loads(pickle.dumps(model))) is type(copy.deepcopy(model)) is type(model)
    torch.optim.SGD(model.parameters()).step()
"""


def ended(folder, *arguments):
    with running(folder, *arguments) as run:
        return run.ended()


def folds(folder, *arguments, flags=("--resume=auto",)):
    """The report, and what the script did."""
    _, report, output = ended(folder, *flags, FOLDS, "result.json", *arguments)
    assert report["status"] != "failed" and not report["warnings"], output
    return report, json.loads((folder / "result.json").read_text())


def test_unused_parameters_fail_as_today_and_train_with_the_flag(tmp_path):
    script = write_script(tmp_path, UNUSED, group=True)
    _, report, _ = ended(tmp_path, script)
    assert report["cause"] == "unused_parameters" and "monai-ddp run --mode auto" in report["remedy"]

    code, report, output = ended(tmp_path, "--nproc-per-node=2", "--mode=auto", "--resume=auto", script)
    assert code == 0, output
    (warning,) = report["warnings"]
    assert "ran no MONAI trainer" in warning and "Resumable" in warning
    assert output.count("--resume does not save these steps") == 1


@pytest.mark.extended
def test_a_later_job_continues_at_the_step_and_trains_no_fold_again(tmp_path):
    report, first = folds(tmp_path, "1:11")
    assert report["status"] == "stopped" and "after step 3 of 8 in epoch 2" in report["evidence"]
    report, second = folds(tmp_path)
    assert report["status"] == "finished" and second["steps"] == [f"1:{step}" for step in range(12, 17)]
    assert second["cases"] == first["cases"] and second["weights"][:1] == first["weights"]
    assert "Resuming after step 3 of 8" in (tmp_path / "output").read_text()
    assert not (tmp_path / "script.json").exists()


@pytest.mark.extended
@pytest.mark.parametrize("own", ["", "own"])
def test_stopped_folds_end_as_those_left_alone(tmp_path, own):
    flags, stopped, alone = ["--resume=auto", "--mode=auto", "--nproc-per-node=2"], tmp_path / "a", tmp_path / "b"
    steps = folds(stopped, "0:3", own, flags=flags)[1]["steps"]
    alone.mkdir()
    shutil.copy(stopped / "script.json", alone)  # for the same seed
    steps += folds(stopped, "1:6", own, flags=flags)[1]["steps"]
    result, expected = (folds(folder, "", own, flags=flags)[1] for folder in (stopped, alone))
    assert result | {"steps": steps + result["steps"]} == expected
    assert (stopped / "own_1" / "resume").exists() == bool(own) != (stopped / "resume").exists()


@pytest.mark.extended
def test_never_and_a_finished_script_start_anew(tmp_path):
    folds(tmp_path, "1:3")
    never = folds(tmp_path, flags=["--resume=never"])[1]
    again = folds(tmp_path)[1]
    assert len(never["steps"]) == len(again["steps"]) == 32 and never["cases"] != again["cases"]


@pytest.mark.extended
def test_a_pinned_mode_is_used_and_a_subclass_is_left_alone(tmp_path):
    body = """
        from torch.nn.parallel import DistributedDataParallel
        class Own(DistributedDataParallel): pass
        assert type(Own(torch.nn.Linear(1, 1))) is Own
        assert DistributedDataParallel(torch.nn.Linear(1, 1), static_graph=True).find_unused_parameters
    """
    code, _, output = ended(tmp_path, "--mode=find-unused", write_script(tmp_path, body, group=True))
    assert code == 0, output


@pytest.mark.extended
def test_separate_trainings_are_not_saved_in_one_folder(tmp_path):
    body = """
        import torch, monai
        network = torch.nn.Linear(1, 1)
        optimizer, batches = torch.optim.SGD(network.parameters()), [[torch.ones(1, 1)] * 2]
        monai.engines.SupervisedTrainer("cpu", 1, batches, network, optimizer, torch.nn.MSELoss(), 1).run()
    """
    _, report, _ = ended(tmp_path, "--nproc-per-node=2", "--resume=auto", write_script(tmp_path, body))
    assert "2 separate trainings" in report["evidence"]


@pytest.mark.extended
def test_a_mode_with_nothing_to_wrap_is_mentioned(tmp_path):
    script = write_script(tmp_path, "assert 'torch' not in sys.modules; sys.exit(0)")
    code, _, output = ended(tmp_path, "--nproc-per-node=2", "--mode=auto", script)
    assert code == 0 and "--mode changed nothing" in output
