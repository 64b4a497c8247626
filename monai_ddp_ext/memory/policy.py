"""The restart policy for memory, shared memory and open files. Imports no torch."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai_ddp_ext.devices import Placement
from monai_ddp_ext.diagnose.causes import classify
from monai_ddp_ext.diagnose.job.records import Outcome, WorkerRecord
from monai_ddp_ext.diagnose.job.root_cause import Verdict
from monai_ddp_ext.diagnose.preflight import free_memory, process_limits, size
from monai_ddp_ext.launch import Job, Report
from monai_ddp_ext.launch.supervisor import Restart
from monai_ddp_ext.memory.advice import gpu_figures, what_to_shrink
from monai_ddp_ext.memory.record import remember, remembered
from monai_ddp_ext.memory.remedies import Facts, Remedies, Spec, next_remedies
from monai_ddp_ext.options import MemoryPolicy
from monai_ddp_ext.variables import MEMORY

_GPU, _RAM = "gpu_out_of_memory", "host_out_of_memory"
# torch reads the first that is set. Up to 2.8 it knows only that one.
_ALLOCATOR = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_NEEDS_RESUME = "With --resume auto and --state-dir, a MONAI trainer would be restarted to need less."


class LessMemory:
    """Restarts a training that ran out of memory, each time with one more remedy.

    Args:
        policy: the setting `memory`, which is not "off".
        folder: where to keep what worked, for the model's next training.
        may_restart: whether a restart would go on from a checkpoint.
        assumed: what holds for workers that have no trainer to tell of.
    """

    def __init__(
        self, policy: MemoryPolicy, placement: Placement, folder: Path | None, may_restart: bool, assumed: Facts
    ) -> None:
        self.may_restart, self._may_split, self._assumed = may_restart, policy == "split", assumed
        self._folder, self._gpus = folder if may_restart else None, placement.gpus
        self._spec = remembered(self._folder, self._gpus) if self._folder else Spec()
        if not self._may_split:
            self._spec = replace(self._spec, remedies=replace(self._spec.remedies, samples=None))
        self._last_on_gpu: tuple[Verdict, Facts] | None = None  # the last failure for GPU memory, with its advice
        self._ram_is_too_small = False

    def variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """To add to `env`, the job's own."""
        remedies, added = self._spec.remedies, {MEMORY: self._spec.to_json()}
        name, conf = _allocator_conf(env)
        if remedies.expandable_segments and not _chooses_allocator(conf):
            added[name] = ",".join(filter(None, [conf, "expandable_segments:True"]))
        return added | ({"NCCL_SHM_DISABLE": "1"} if remedies.nccl_sockets else {})

    def after(self, verdict: Verdict | None, outcome: Outcome, job: Job) -> tuple[Verdict | None, Restart | None]:
        self._learn(verdict, outcome)
        if verdict is None or verdict.status != "failed":
            return verdict, None
        verdict = _with_lost_batch(verdict, outcome)
        now, culprit, cause = self._spec.remedies, outcome.record(verdict.rank), verdict.cause
        facts = self._facts(verdict, outcome, job)
        if cause == _GPU:
            verdict = self._with_gpu_advice(verdict, culprit, facts)
            self._last_on_gpu = verdict, facts
        elif cause == _RAM:
            verdict = replace(verdict, remedy=f"{_ram_figures(job.placement.workers)} {verdict.remedy}")
        elif cause == "wrong_device" and now.validate_on_cpu and facts.phase == "validate" and self._last_on_gpu:
            first, error = self._last_on_gpu[0], verdict.evidence.partition("\n")[0]
            return replace(first, evidence=f"{first.evidence}\nThis validation cannot run on the CPU: {error}"), None

        more = next_remedies(now, cause, facts, self._may_split, not self._ram_is_too_small)
        if more is None and cause == _RAM and now.activations_in_ram and self._last_on_gpu:
            self._ram_is_too_small, (first, facts) = True, self._last_on_gpu
            now = replace(now, activations_in_ram=False)
            more = next_remedies(now, _GPU, facts, self._may_split, may_use_ram=False)
            verdict = replace(first, evidence=f"{first.evidence}\nRAM cannot hold the activations either.")
        if not self.may_restart:
            could_help = more is not None or (cause == _GPU and job.python)
            return replace(verdict, remedy=f"{verdict.remedy} {_NEEDS_RESUME}") if could_help else verdict, None
        if more is None or not outcome.can_restart:
            return verdict, None
        self._spec = replace(self._spec, remedies=more, model=self._spec.model if cause != _GPU else None)
        new = [text for name, text in more.sentences().items() if text != now.sentences().get(name)]
        changed = replace(job, env={**job.env, **self.variables(job.env)})
        return verdict, Restart(changed, " ".join(["Restarting with one change.", *new]))

    def added_to(self, report: Report) -> Report:
        said = report.attempts[-1].notices("memory_changes")
        by_name = {name: text for changes in said for name, text in changes.items()}
        return replace(report, memory=tuple(filter(None, by_name.values())))

    def _learn(self, verdict: Verdict | None, outcome: Outcome) -> None:
        """Rank 0's trainer says which remedies it used: none of an earlier job's, if the model is another."""
        first = outcome.record(0)
        trainers = _sent(first, "memory_trainer")
        if (steps := _sent(first, "step_seconds")) and self._spec.remedies == Remedies():
            self._spec = replace(self._spec, step_seconds=steps[-1])
        if not trainers:
            return
        used = Remedies.from_dict(trainers[-1]["remedies"])
        self._spec = replace(self._spec, remedies=self._spec.remedies.with_gpu_of(used))
        if self._folder and (verdict is None or (steps and verdict.cause not in (_GPU, _RAM, "wrong_device"))):
            remember(self._folder, self._gpus, trainers[-1]["model"], used)

    def _facts(self, verdict: Verdict, outcome: Outcome, job: Job) -> Facts:
        told: dict[str, Any] = {}
        for sent in outcome.notices("memory_facts"):
            told |= {name: max(value, told.get(name, value)) for name, value in sent.items()}
        failure: dict[str, Any] = next(reversed(_sent(outcome.record(verdict.rank), "memory_failure")), {})
        chose = _chooses_allocator(_allocator_conf(job.env)[1])
        is_nccl = "nccl" in verdict.evidence.lower()
        return replace(self._assumed, **told, **failure, chose_allocator=chose, is_nccl=is_nccl)

    def _with_gpu_advice(self, verdict: Verdict, culprit: WorkerRecord | None, facts: Facts) -> Verdict:
        texts = (link.original.text for link in culprit.error.chain) if culprit and culprit.error else ()
        figures = next(filter(None, map(gpu_figures, texts)), "")
        shrink = what_to_shrink(facts, self._may_split)
        keeps_own = not shrink or verdict.gpu_is_shared
        return replace(verdict, remedy=" ".join(filter(None, [figures, verdict.remedy * keeps_own, shrink])))


def _sent(record: WorkerRecord | None, key: str) -> list[Any]:
    return record.sent(key) if record else []


def _with_lost_batch(verdict: Verdict, outcome: Outcome) -> Verdict:
    """The worker's own error only says that its loader's worker has died."""
    if lost := _sent(outcome.record(verdict.rank), "lost_batch"):
        evidence = f"A data loader's worker could not pass a batch on: {lost[0]}"
        return Verdict.of(classify(lost[0]) or "exception", verdict.rank, evidence)
    return verdict


def _allocator_conf(env: Mapping[str, str]) -> tuple[str, str]:
    given = {**os.environ, **env}
    name = next((name for name in _ALLOCATOR if given.get(name)), _ALLOCATOR[0])
    return name, given.get(name, "")


def _chooses_allocator(conf: str) -> bool:
    return bool(re.search("expandable_segments|cudaMallocAsync", conf))


def _ram_figures(workers: int) -> str:
    free, total = free_memory()
    if (limit := min(process_limits().values(), default=free)) * workers < free:
        return f"A worker needed more than the {size(limit)} that `ulimit` allows each process."
    who = "One worker" if workers == 1 else f"This node's {workers} workers"
    return f"{who} needed more than the {size(free)} of RAM that is free, of {size(total)}."
