"""From what the steps did to the torch mode that they need, and why. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from monai_ddp_ext.ddp.analysis.usage import Fact, History, Trait

MODES = ("default", "static_graph", "find_unused")  # the fastest first

# What goes wrong, and the modes that it defeats. tests/upstream/test_torch_ddp.py holds torch to this.
_FACTS = (
    (Fact.UNFROZEN, MODES, "got a gradient after being frozen or absent when the network was wrapped"),
    (Fact.CHANGED, ("static_graph",), "changed in use from one step to another"),
    (Fact.TWICE, ("default", "find_unused"), "got several gradients in one backward pass (re-entrant checkpointing)"),
    (Fact.MISSED, ("default",), "got no gradient in a step"),
    (Fact.HIDDEN, ("find_unused",), "got a gradient where torch's search misses it, as in re-entrant checkpointing"),
    (Fact.DROPPED, ("static_graph",), "fed only an output that the loss leaves out"),
    (Fact.STRANDED, ("find_unused",), "fed only an output that the loss leaves out, inside an object"),
)
_TRAITS = (
    (Trait.LATE, MODES, "a worker's gradients did not all come from a backward pass through the network's output"),
    (Trait.IDLE, MODES, "a worker's backward pass reached no parameter at all"),
    (Trait.REPEATED, MODES, "one forward pass is followed by several backward passes"),
    (Trait.ACCUMULATES_FIRST, ("static_graph",), "the first backward pass ran under no_sync"),
    (Trait.OUTPUT_WRAPPED, ("static_graph",), "the output is an object that torch does not look inside"),
)


@dataclass(frozen=True)
class Decision:
    """What the steps seen so far need. It is the same on every rank."""

    mode: str | None
    """The fastest of torch's modes that would be right, or None if none would be."""
    reason: str
    unused: tuple[str, ...]
    """The parameters that have never had a gradient on any rank, frozen ones included."""


def objections(history: History, mode: str, limit: int | None = 3) -> list[str]:
    """Why `mode` would fail or be wrong on these steps, naming up to `limit` parameters a reason."""
    found = [
        f"{listed(names, limit)} {text}"
        for fact, defeated, text in _FACTS
        if mode in defeated and (names := history.having(fact))
    ]
    return found + [text for trait, defeated, text in _TRAITS if mode in defeated and history.traits & trait]


def decide(history: History) -> Decision:
    uneven = history.having(Fact.UNEVEN)
    # A graph that differs between ranks follows the data, so it is unlikely to stay as it is.
    preferred = ("default", "find_unused", "static_graph") if uneven else MODES
    mode = next((mode for mode in preferred if not objections(history, mode)), None)
    if mode == "default":
        reasons = ["every trainable parameter gets one gradient in every step"]
    elif mode == "static_graph":
        reasons = ["the graph is the same in every step, but " + " and ".join(objections(history, "default"))]
    elif mode == "find_unused" and uneven:
        reasons = [f"{listed(uneven)} got a gradient on some workers only"]
    elif mode == "find_unused":
        reasons = objections(history, "default") + objections(history, "static_graph")
    else:
        reasons = [objections(history, defeated)[0] for defeated in MODES]
    return Decision(mode, "; ".join(dict.fromkeys(reasons)), history.lacking(Fact.USED | Fact.FRESH))


def describe(decision: Decision, history: History, network: str, pinned: str | None) -> str:
    """The decision as a line for the log."""
    how = f" in the pinned mode {pinned}" if pinned else ""
    stock = f"torch's DDP would take mode {decision.mode}" if decision.mode else "None of torch's modes would do that"
    unused = [name for name in decision.unused if history.facts[name] & Fact.MISSED]
    frozen = [name for name in decision.unused if not history.facts[name] & Fact.MISSED]
    return (
        f"AutoDDP: averaged the gradients of {network}{how}. {stock}: {decision.reason}. "
        + (f"Unused parameters ({len(unused)}): {', '.join(unused)}." if unused else "No unused parameters.")
        + (f" Frozen: {listed(frozen)}." if frozen else "")
    )


def listed(names: Sequence[str], limit: int | None = 3) -> str:
    if limit is None or len(names) <= limit + 1:
        return ", ".join(names)
    return f"{', '.join(names[:limit])} and {len(names) - limit} more parameters"
