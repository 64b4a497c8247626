"""The settings that every integration shares, parsed from text as people type it."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from monai_ddp_ext.errors import UsageError

Mode = Literal["auto", "default", "find_unused", "static_graph"]
StorePolicy = Literal["repair", "check", "off"]
Resume = Literal["auto", "never"]
CasePolicy = Literal["stop", "skip", "off"]
MemoryPolicy = Literal["auto", "split", "off"]
Publish = Literal["safe", "always"]
Validation = Literal["stable", "app"]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]

MAX_WORKERS = 256
LABEL_ONLY = frozenset({"publish", "validation"})


class Options(BaseModel):
    """How one training is run. `docs/reference.md` describes each setting."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    workers: Literal["auto"] | Annotated[int, Field(ge=1, le=MAX_WORKERS)] = "auto"
    mode: Mode = "auto"
    store: StorePolicy = "repair"
    resume: Resume = "auto"
    max_restarts: Annotated[int, Field(ge=0)] = 2
    hang_timeout: Literal["auto", "off"] | Seconds = "auto"
    cases: CasePolicy = "stop"
    checkpoint_every: Literal["auto", "epoch"] | Seconds = "auto"
    memory: MemoryPolicy = "auto"
    publish: Publish = "safe"
    validation: Validation = "stable"


# For each setting: the words that it takes, and the numbers.
_ACCEPTED: dict[str, tuple[tuple[str, ...], str | None]] = {
    "workers": (("auto",), f"a whole number from 1 to {MAX_WORKERS}"),
    "mode": (get_args(Mode), None),
    "store": (get_args(StorePolicy), None),
    "resume": (get_args(Resume), None),
    "max_restarts": ((), "a whole number, 0 or more"),
    "hang_timeout": (("auto", "off"), "a number of seconds"),
    "cases": (get_args(CasePolicy), None),
    "checkpoint_every": (("auto", "epoch"), "a number of seconds"),
    "memory": (get_args(MemoryPolicy), None),
    "publish": (get_args(Publish), None),
    "validation": (get_args(Validation), None),
}


def parse_options(values: Mapping[str, Any], prefix: str = "", in_label: bool = False) -> Options:
    """Parse settings whatever their letter case and spacing. `prefix` is how the user wrote keys, for messages."""
    cleaned, names = {}, [name for name in _ACCEPTED if in_label or name not in LABEL_ONLY]
    for key, value in values.items():
        name = clean(key)
        if name in LABEL_ONLY and not in_label:
            raise UsageError(f"'{prefix}{key}' applies only to MONAI Label, which serves a model. Leave it out here.")
        if name not in names:
            known = [prefix + setting for setting in names]
            raise UsageError(
                f"'{prefix}{key}' is not a setting.{suggest(name, names, prefix)} Settings: {', '.join(known)}."
            )
        # YAML reads a bare `off` as False.
        cleaned[name] = "off" if value is False else clean(value)
    try:
        return Options.model_validate(cleaned)
    except ValidationError as failure:
        name = str(failure.errors()[0]["loc"][0])
        words, numbers = _ACCEPTED[name]
        typed = next(value for key, value in values.items() if clean(key) == name)
        raise UsageError(
            f"{prefix}{name} cannot be '{typed}'.{suggest(cleaned[name], words)} "
            f"Use {' or '.join(filter(None, (*words, numbers)))}."
        ) from None


def clean(text: object) -> Any:
    """A key or word without the differences that do not matter: case, outer spaces, inner `-` for `_`."""
    word = str(text).strip().lower()
    return word.replace("-", "_") if word[:1].isalpha() else word


def suggest(typed: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence with the nearest right spelling, or nothing if none is near."""
    nearest = difflib.get_close_matches(typed, list(known), n=1, cutoff=0.5)
    return f" Did you mean '{prefix}{nearest[0]}'?" if nearest else ""
