"""What a step did on one rank, in the form in which ranks exchange it, and what all steps so far add up to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np


class Fact(IntEnum):
    """Bits that describe one parameter in one synchronised backward pass."""

    FRESH = 1 << 0  # holds a gradient that is not averaged yet, from this pass or an unsynchronised one
    DENSE = 1 << 1  # holds a dense gradient, of any age
    STALE = 1 << 2  # its gradient changed after its bucket was sent
    USED = 1 << 3  # got a gradient in this pass
    MISSED = 1 << 4  # was trainable when wrapped, and got none
    UNFROZEN = 1 << 5  # was frozen or absent when wrapped, and got one
    TWICE = 1 << 6  # got several, which takes re-entrant checkpointing
    HIDDEN = 1 << 7  # got one, but is not in the graph behind the outputs
    CHANGED = 1 << 8  # got more or fewer than in this rank's first pass
    UNEVEN = 1 << 9  # got one on some ranks only
    DROPPED = 1 << 10  # lies behind an output that the first pass left out of the loss
    STRANDED = 1 << 11  # the same, and that output is inside an object


class Trait(IntEnum):
    """Bits that describe a step as a whole."""

    LATE = 1 << 0  # averaged at the optimizer's step, as no backward pass had done it
    REPEATED = 1 << 1  # a further backward pass, with no forward pass since the last
    ACCUMULATES_FIRST = 1 << 2  # the very first backward pass ran under no_sync
    IDLE = 1 << 3  # a backward pass went through the output and reached no parameter
    OUTPUT_WRAPPED = 1 << 4  # the output is not made of tensors, lists, tuples and dicts
    SUSPECT = 1 << 5  # something happened that can let weights drift apart
    STEPPED = 1 << 6  # an optimizer has taken a step since the last pass


NEVER = (1 << 15) - 1
_SHIFT = 16


def pack_flags(facts: np.ndarray, arrivals: Sequence[int], traits: int) -> np.ndarray:
    """One number a parameter, with its facts and its position in the order of `arrivals`; then the traits."""
    positions = np.full(len(facts), NEVER, np.int32)
    positions[arrivals] = np.minimum(np.arange(len(arrivals)), NEVER)
    return np.append(facts | positions << _SHIFT, traits).astype(np.int32)


@dataclass(frozen=True)
class Step:
    """One synchronised backward pass on all ranks: the facts that hold on any, and the latest position on any."""

    facts: np.ndarray
    positions: np.ndarray
    traits: int

    @classmethod
    def from_flags(cls, rows: np.ndarray) -> "Step":
        anywhere = np.bitwise_or.reduce(rows) & ((1 << _SHIFT) - 1)
        disputed = anywhere ^ np.bitwise_and.reduce(rows)
        facts = anywhere[:-1] | (disputed[:-1] & Fact.USED != 0) * Fact.UNEVEN
        traits = anywhere[-1] | (disputed[-1] & Trait.STEPPED != 0) * Trait.SUSPECT
        return cls(facts, rows.max(axis=0)[:-1] >> _SHIFT, int(traits))

    def any(self, fact: int) -> bool:
        return bool(self.where(fact).any())

    def where(self, fact: int) -> np.ndarray:
        return self.facts & fact != 0


@dataclass(frozen=True)
class History:
    """Every fact that has held for each parameter, by name, and every trait, on any rank in any step."""

    facts: dict[str, int] = field(default_factory=dict)
    traits: int = 0

    def after(self, step: Step, names: Sequence[str]) -> "History":
        facts = {name: self.facts.get(name, 0) | new for name, new in zip(names, step.facts.tolist(), strict=True)}
        return History(facts, self.traits | step.traits)

    def having(self, fact: int) -> tuple[str, ...]:
        return tuple(name for name, facts in self.facts.items() if facts & fact)

    def lacking(self, fact: int) -> tuple[str, ...]:
        return tuple(name for name, facts in self.facts.items() if not facts & fact)
