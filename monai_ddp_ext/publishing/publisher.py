"""The handler that scores the served model before a round trains, and shows the `Gate` what the round saves."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events
from monai.handlers import CheckpointLoader, ValidationHandler
from torch import nn

from monai_ddp_ext import collectives
from monai_ddp_ext.atomic import replacing
from monai_ddp_ext.checkpoint.best_model import divert_savers, has_written
from monai_ddp_ext.checkpoint.files import Checkpoints, is_whole, save_whole
from monai_ddp_ext.events import add_first, attached
from monai_ddp_ext.handlers import MLFlowHandler
from monai_ddp_ext.launch import heartbeat
from monai_ddp_ext.publishing.comparison import Comparison
from monai_ddp_ext.publishing.gate import Gate
from monai_ddp_ext.publishing.names import short_names
from monai_ddp_ext.publishing.round import Round
from monai_ddp_ext.publishing.scoring import Score, Scorer, files_of
from monai_ddp_ext.publishing.weights import NOT_FINITE, Unusable, bare, loaded, read_weights
from monai_ddp_ext.redaction import without_secrets
from monai_ddp_ext.training.context import WorkerContext


class Publisher:
    """Attach it on every rank, after `instrument_trainer`.

    Args:
        round_: what the integration knows.
        context: the trainer's.
        candidate: the file that the savers write, if it is not the served one. A saver of the served file is diverted.
        evaluator: by default, that of the trainer's `ValidationHandler`.
    """

    def __init__(
        self, round_: Round, context: WorkerContext, candidate: Path | None = None, evaluator: Engine | None = None
    ) -> None:
        self.round, self.evaluator = round_, evaluator
        self.checkpoints = Checkpoints(context.state_dir)
        self.diverts = candidate is None or candidate.resolve() == round_.served.resolve()
        self.candidate = context.state_dir / "candidate.pt" if self.diverts or not candidate else candidate
        self.is_guarded = not self.diverts
        """On rank 0: whether the served file is written by nobody else."""
        self.on_decided: Callable[[Gate], None] = lambda gate: None
        """Called on rank 0 after each validation, or each epoch if there is none."""
        self.gate: Gate | None = None
        self._scorer: Scorer | None = None
        self._has_begun = False
        self._names: dict[str, str] = {}
        self._judged = self._before_validation = self._stamp()
        self._validated: tuple[int, Score] | None = None

    def attach(self, trainer: Engine) -> None:
        self.trainer = trainer
        add_first(trainer, Events.STARTED, self._wire)

    @property
    def _network(self) -> nn.Module | None:
        networks = (getattr(engine, "network", None) for engine in (self.evaluator, self.trainer))
        network = next((each for each in networks if isinstance(each, nn.Module)), None)
        return None if network is None else bare(network)

    def _wire(self, trainer: Engine) -> None:
        """Now the app's handlers are all there, and ResilienceHandler's are still to come."""
        if trainer.has_event_handler(self._finish):  # It is run once more.
            return
        self._divert()
        # Added in two steps, so that `_begin` follows the loading of both the starting weights and a checkpoint.
        trainer.add_event_handler(Events.STARTED, self._add_begin)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._end_epoch)
        trainer.add_event_handler(Events.COMPLETED, self._finish)

    def _add_begin(self, trainer: Engine) -> None:
        if not trainer.has_event_handler(self._begin):
            trainer.add_event_handler(Events.STARTED, self._begin)

    def _divert(self) -> None:
        validators = [handler.validator for handler in attached([self.trainer], ValidationHandler)]
        engines = list(filter(None, [self.evaluator, *validators]))
        self.evaluator = engines[0] if engines else None
        if self.diverts:
            savers = [each for each in engines if divert_savers([each], self.round.served, self.candidate)]
            self.is_guarded = divert_savers([self.trainer], self.round.served, self.candidate) or bool(savers)
            # Of several evaluators, the one whose metric chooses the model.
            number = collectives.broadcast_object(engines.index(savers[0]) if savers else 0)
            self.evaluator = engines[number] if number < len(engines) else None

    def _begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        self.is_guarded = collectives.broadcast_object(self.is_guarded)
        comparison, training_cases = self._survey()
        loaders = attached([self.trainer], CheckpointLoader)

        def open_gate() -> list[Any]:
            heartbeat("save")
            self.gate = Gate(self.round, self.checkpoints, comparison, training_cases)
            return self.gate.open(Path(loaders[-1].load_path).absolute() if loaders else None, self.is_guarded)

        for version in collectives.on_rank_0(open_gate):
            score, problem = self._score_file(self.round.store.path(version))
            if self.gate:
                self.gate.note_score(version, score.value, self._by_case(score), problem)
        if not self.is_guarded:
            self.gate = None
            return
        if self.gate and has_written(self.checkpoints, self.candidate) and not self.gate.has_judged(self.candidate):
            self._judged = None  # The last attempt died between saving and deciding.
        if self._scorer and self.evaluator:
            add_first(self.evaluator, Events.STARTED, self._start_validation)
            self.evaluator.add_event_handler(Events.COMPLETED, self._end_validation)

    def _survey(self) -> tuple[Comparison, list[str]]:
        """The validation and the training cases. From the datasets, which lack any case that was left out."""
        evaluator = self.evaluator if self.is_guarded else None
        training, validation = (
            sorted(set().union(*collectives.all_gather_object(files_of(engine) if engine else [])))
            for engine in (self.trainer, evaluator)
        )
        self._names = short_names([*training, *validation])
        has_cases = collectives.all_gather_object(evaluator.state.epoch_length != 0 if evaluator else None)
        comparison = Comparison([])
        if evaluator and any(has_cases):
            scorer = self._scorer = Scorer(evaluator, is_shared=None not in has_cases)
            comparison = Comparison([self._names[file] for file in validation], scorer.metric, scorer.lower_is_better())
        return comparison, [self._names[file] for file in training]

    def _score_file(self, path: Path) -> tuple[Score, str | None]:
        """The score, or why there is none. Every rank must call this."""
        if (network := self._network) is None:
            return Score(), "cannot be scored (the evaluator has no `network`)"
        try:
            if not (self._scorer and self._scorer.metric):
                read_weights(path, network)
                return Score(), None
            with loaded(path, network, self.round.strict):
                return self._scorer.score_unseen(), None
        except Unusable as problem:
            return Score(), str(problem)

    def _by_case(self, score: Score) -> dict[str, float | None]:
        return {self._names.get(file) or Path(file).name: value for file, value in score.by_file.items()}

    def _stamp(self) -> tuple[int, ...] | None:
        """Changes when the candidate does."""
        stat = self.candidate.stat() if self.candidate.exists() else None
        return stat and (stat.st_ino, stat.st_mtime_ns, stat.st_size)

    def _start_validation(self) -> None:
        self._before_validation = self._stamp()

    def _end_validation(self) -> None:
        assert self._scorer
        score = self._scorer.latest()
        if self.gate:
            if self._stamp() != self._before_validation:
                self._offer(score)
            self._before_validation, self._validated = self._stamp(), (self.trainer.state.iteration, score)
            self.on_decided(self.gate)

    def _end_epoch(self) -> None:
        """For a saver on the trainer. What it saves between validations is scored when the round ends."""
        if self.gate and not self._scorer:
            self._offer(Score())
            self.on_decided(self.gate)
        elif self.gate and self._validated and self._stamp() != self._before_validation:
            iteration, score = self._validated
            if iteration == self.trainer.state.iteration:
                self._offer(score)

    def _finish(self) -> None:
        if not self.is_guarded:
            return
        if self.gate and not self._scorer and self.evaluator and self._stamp() == self._judged:
            self._save_unvalidated()
        self._end_epoch()
        if collectives.broadcast_object(self._stamp() not in (None, self._judged)):
            score, _ = self._score_file(self.candidate)
            if self.gate:
                self._offer(score)
                self.on_decided(self.gate)
        if self.gate:
            self.gate.finish(self._mlflow_run(waits=True))

    def _save_unvalidated(self) -> None:
        """The saver follows a validation, so with an evaluator that has no case the training would be lost."""
        if not has_written(self.checkpoints, self.candidate) and (network := self._network) is not None:
            with replacing(self.candidate) as partial:
                save_whole(network.state_dict(), partial)

    def _offer(self, score: Score) -> None:
        assert self.gate
        if (stamp := self._stamp()) in (None, self._judged):
            return
        self._judged = stamp
        heartbeat("save")
        try:
            read_weights(self.candidate, nn.Module() if self._network is None else self._network)
        except Unusable as problem:
            # An app may save, and serve, a whole file that only it can read.
            if str(problem) == NOT_FINITE or not is_whole(self.candidate):
                return self.gate.refuse(self.candidate, str(problem))
        facts = {"epoch": self.trainer.state.epoch, "mlflow": self._mlflow_run(), "case_scores": self._by_case(score)}
        self.gate.offer(self.candidate, score.value, **facts)

    def _mlflow_run(self, waits: bool = False) -> dict[str, Any] | None:
        for handler in attached(filter(None, [self.trainer, self.evaluator]), MLFlowHandler):
            if state := handler.state_dict():
                run = handler.cur_run if waits and not state["run_id"] else None
                return {
                    "tracking_uri": without_secrets(handler.tracking_uri),
                    "experiment": handler.experiment_name,
                    "run_name": state["name"],
                    "run_id": run.info.run_id if run else state["run_id"],
                }
        return None
