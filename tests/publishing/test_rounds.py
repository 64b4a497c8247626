"""What a round serves, keeps and says, with real engines."""

import shlex
from math import inf

import pytest
import torch
from click.testing import CliRunner
from ignite.engine import Events
from ignite.metrics import MeanSquaredError
from monai.handlers import MeanAbsoluteError, from_engine

from monai_ddp_ext import collectives
from monai_ddp_ext.cli import main
from monai_ddp_ext.publishing.gate import Gate
from monai_ddp_ext.publishing.index import KEPT
from monai_ddp_ext.publishing.restore import restore
from tests.handlers.ranks import on_ranks
from tests.publishing.rounds import Net

PAIR = from_engine(["pred", "label"])


def test_a_worse_model_is_kept_but_never_served_until_the_command_is_run(lab):
    assert "No model was served before" in lab.train(0.5, 0.9)
    trainer, served = lab.build([0.2, 0.3]), []
    lab.evaluator.add_event_handler(Events.EPOCH_COMPLETED, lambda: served.append(lab.value))
    trainer.run()
    said = lab.said()
    assert "near 0.3 on 2 validation cases, against 0.9 for the served version 1" in said
    assert (served, lab.value, lab.numbers) == ([0.9, 0.9], 0.9, [1, 2])
    assert CliRunner().invoke(main, shlex.split(said.rpartition("monai-ddp")[2])).exit_code == 0
    assert lab.value == 0.3


def test_small_losses_do_not_add_up(lab):
    lab.train(0.9)
    assert "0.885 on 2 validation cases, against 0.9" in lab.train(0.885)
    assert "0.9 for the best, version 1" in lab.train(0.87)
    assert lab.value == 0.885


def test_a_resumed_round_has_one_version_and_its_first_baseline(lab):
    lab.train(0.9)
    with pytest.raises(ValueError, match="on fire"):
        lab.train(0.885, None, 0.89)
    assert "Version 2 is published" in lab.said()
    assert "0.89 on 2 validation cases, against 0.9 for version 1" in lab.train(None, 0.1, 0.89)
    assert (lab.numbers, lab.value, len(list(lab.store.folder.glob("*.pt")))) == ([1, 2], 0.89, 2)


def test_a_model_that_was_saved_but_not_judged(lab, monkeypatch):
    lab.train(0.5)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Gate, "offer", lambda *_, **__: 1 / 0)
        lab.train(0.9, 0.1)
    assert lab.round.better_start(lab.state_dir / "candidate.pt", pretrained=True) == lab.served
    assert "near 0.9 on" in lab.train(0.9, 0.1)


def test_always_publishes_a_worse_model_but_no_infinite_one(lab):
    lab.train(0.9)
    assert "That is clearly worse.\nTo go back: monai-ddp" in lab.train(0.1, policy="always")
    with pytest.raises(FloatingPointError):
        lab.train(inf, policy="always")
    trainer = lab.build([0.5], policy="always")  # An app's own code may save it, unchecked.
    lab.evaluator.add_event_handler(Events.EPOCH_COMPLETED, lambda: lab.put(inf, lab.state_dir / "candidate.pt"))
    trainer.run()
    assert "NaN or infinite weights" in lab.said()
    assert (lab.value, lab.numbers) == (0.1, [1, 2])


@pytest.mark.parametrize("how", ["metric_cmp_fn", "negative_sign"])
def test_lower_is_better(lab, how):
    def train(value):
        evaluator = {"key_val_metric": {"error": MeanAbsoluteError(output_transform=PAIR)}}
        evaluator |= {"metric_cmp_fn": lambda new, best: new < best} if how == "metric_cmp_fn" else {}
        return lab.train(value, evaluator=evaluator, saver={"key_metric_negative_sign": how == "negative_sign"})

    assert ["held back" in train(value) for value in (0.5, 0.8, 0.7)] == [False, False, True]


def test_a_validation_label_that_has_changed_is_named(lab):
    def train(value, target):
        cases = [{"image": "/studies/a.nii", "target": target}, "b"]
        evaluator = {"key_val_metric": {"error": MeanAbsoluteError(output_transform=PAIR)}}
        return lab.train(value, val=cases, evaluator=evaluator, saver={"key_metric_negative_sign": True})

    train(0.9, target=1.0)
    said = train(0.5, target=0.0)
    assert "far worse than it did on a.nii. Check" in said and "To go back" in said


def test_a_metric_without_values_for_each_case(lab):
    metric = MeanSquaredError(lambda output: (output[0]["pred"], output[0]["label"]))
    lab.train(0.5, evaluator={"key_val_metric": {"error": metric}})
    (version,) = lab.store.read().versions
    assert (version.score, version.case_scores) == (0.5, {})


def test_without_a_score_it_says_so_and_publishes(lab):
    lab.train(0.9)
    assert "without a check, since there is no validation case" in lab.train(0.1, val=[])
    assert lab.value == 0.1
    final = {"save_final": True, "final_filename": "net.pt"}
    assert "has no key metric" in lab.train(0.2, evaluator={"key_val_metric": None}, on_trainer=final)
    assert (lab.value, lab.store.read().best) == (0.2, 1)


def test_a_final_model_is_scored_though_it_was_not_validated(lab):
    lab.put(0.9)
    said = lab.train(0.1, 0.95, 0.3, on_trainer={"save_final": True, "final_filename": "net.pt"})
    assert "near 0.3 on" in said and lab.value == 0.9


def test_a_served_file_that_the_training_writes_by_itself(lab):
    lab.put(0.9)
    trainer = lab.build([0.1], saver={"key_metric_filename": "other.pt"})
    trainer.add_event_handler(Events.COMPLETED, lambda: lab.put(0.1))
    trainer.run()
    assert "replaced without a check" in lab.said()
    restore(lab.store)
    assert lab.value == 0.9


def test_the_pretrained_file_is_the_served_one_until_a_model_is_published(lab):
    lab.put(0.9, pretrained := lab.served.with_name("pretrained.pt"))
    assert "held back" in lab.train(0.5, pretrained=pretrained) and not lab.served.exists()
    lab.train(0.95, pretrained=pretrained)
    restore(lab.store)
    assert lab.served.read_bytes() == pretrained.read_bytes()


@pytest.mark.parametrize(
    ("write", "problem"),
    [
        (lambda lab: lab.put(0.9, size=2), "no longer fits the network (value is [2], not [1])"),
        (lambda lab: torch.save({"other": torch.ones(1)}, lab.served), "no longer fits the network"),
        (lambda lab: lab.served.write_text("notes"), "cannot be read"),
        (lambda lab: lab.put("nan"), "has NaN or infinite weights"),
    ],
)
def test_a_served_file_that_cannot_be_scored_is_kept_and_replaced(lab, write, problem):
    write(lab)
    content = lab.served.read_bytes()
    assert problem in lab.train(0.1)
    assert (lab.value, lab.store.path(lab.store.read().get(1)).read_bytes()) == (0.1, content)


def test_a_bad_validation_case_raises_its_own_error(lab):
    lab.put(0.9)
    with pytest.raises(RuntimeError) as failure:
        lab.train(0.5, val=["v1", "bad"])
    assert isinstance(failure.value.__cause__, EOFError) and lab.value == 0.9


@pytest.mark.parametrize("change", [lambda lab: restore(lab.store, 1), lambda lab: lab.put(0.5)])
def test_what_a_user_serves_in_mid_round_stays(lab, change):
    lab.train(0.5)
    trainer = lab.build([0.6, 0.7])
    trainer.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: change(lab))
    trainer.run()
    assert lab.value == 0.5 and "became the served one while this round trained" in lab.said()


def test_a_restore_in_mid_round_can_be_undone(lab):
    lab.train(0.5)
    trainer = lab.build([0.6, 0.7])
    trainer.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: restore(lab.store))
    trainer.run()
    restore(lab.store)
    assert (lab.value, lab.numbers) == (0.6, [1, 2, 3])


def test_fewer_validation_cases_after_a_restart_are_scored_again(lab, monkeypatch):
    monkeypatch.setattr("monai_ddp_ext.training.context.changes", lambda *_: [])  # A restart resumes even so.
    cases = [{"image": "/studies/a.nii", "target": 1.0}, {"image": "/studies/b.nii", "target": 0.0}]
    lab.put(1.0)
    with pytest.raises(ValueError, match="on fire"):
        lab.train(None, val=cases)
    assert "near 0.5 on 1 validation case, against 1 for" in lab.train(0.5, val=cases[:1])


@pytest.mark.extended
def test_a_compiled_network_is_scored(lab):
    torch.save(torch.compile(Net(0.9), backend="eager").state_dict(), lab.served)
    trainer = lab.build([0.5])
    lab.evaluator.network = torch.compile(lab.evaluator.network, backend="eager")
    trainer.run()
    assert "against 0.9 for the served" in lab.said()


def test_pruning_spares_the_best_the_served_and_a_users_file(lab):
    lab.put(0.5)
    for value in (0.9, 0.89, *(number / 100 for number in range(KEPT + 2))):
        lab.train(value)
    assert lab.numbers == [1, 2, 3, *range(6, 6 + KEPT)]
    assert len(list(lab.store.folder.glob("*.pt"))) == KEPT + 3


def test_where_the_next_round_starts(lab):
    own = lab.state_dir / "candidate.pt"

    def starts():
        return [lab.round.better_start(own, pretrained) == lab.served for pretrained in (True, False)]

    lab.train(0.9, name="main")
    assert starts() == [False, False]
    lab.train(0.1, name="main")
    assert starts() == [True, True]
    lab.train(0.2, name="trial")
    assert starts() == [True, False]
    lab.train(0.95, name="main")
    before = lab.round.fingerprint(pretrained=True)
    restore(lab.store)
    assert starts() == [True, True] and lab.round.fingerprint(pretrained=True) != before


def test_nothing_sees_the_served_models_validation(lab):
    lab.put(0.9)
    trainer, seen = lab.build([0.5]), []
    for event in (Events.STARTED, Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED, Events.COMPLETED):
        lab.evaluator.add_event_handler(event, lambda: seen.append(trainer.state.epoch))
    trainer.add_event_handler(Events.EPOCH_STARTED, lambda: seen.append(trainer.network.value.item()))
    trainer.run()
    assert seen == [0.0, 1, 1, 1, 1, 1]
    assert lab.evaluator.state.best_metric == 0.5


@pytest.mark.parametrize("workers", [2, pytest.param(4, marks=pytest.mark.extended)])
def test_each_case_has_its_score_on_any_number_of_workers(lab, workers):
    cases = [{"image": f"/studies/{target}.nii", "target": target / 4} for target in (4, 3, 2)]
    lab.put(0.5)

    def rounds():
        lab.train(0.0, val=cases)
        collectives.broadcast_object(None)
        return lab.train(0.1, val=cases[:1])

    assert "near 0.1 on 1 validation case, against 0.5" in on_ranks(workers, rounds)[0]
    found, held, _ = lab.store.read().versions
    assert (found.score, found.case_scores) == (0.75, {"4.nii": 0.5, "3.nii": 0.25, "2.nii": 0.0})
    assert held.case_scores == {"4.nii": 1.0, "3.nii": 0.75, "2.nii": 0.5}
    assert held.training_cases == ["t1.nii.gz", "t2.nii.gz", "t3.nii.gz"]
