"""The `ddp_ext` keys of a MONAI Label server's `conf`."""

import difflib
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from monai_ddp_ext.errors import UsageError
from monai_ddp_ext.options import Options, clean, parse_options, suggest

PREFIX = "ddp_ext"
_SETTINGS = tuple(Options.model_fields)
_EVERY_MODEL = ""


@dataclass(frozen=True)
class Conf:
    """Switches and settings by model; those for every model are under the empty name."""

    switches: Mapping[str, bool]
    settings: Mapping[str, Mapping[str, Any]]

    def enabled(self, model: str) -> bool:
        return self.switches.get(clean(model), self.switches.get(_EVERY_MODEL, True))

    def options(self, model: str) -> Options:
        given = {**self.settings.get(_EVERY_MODEL, {}), **self.settings.get(clean(model), {})}
        return parse_options({"cases": "skip", **given}, in_label=True)  # One reader's bad case must not block all.


def parse_conf(conf: Mapping[str, Any], models: Collection[str] | None = None) -> Conf:
    """Check and sort our keys. Where the app's `models` are not known, any name may be one."""
    known = None if models is None else [clean(model) for model in models]
    switches: dict[str, bool] = {}
    settings: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, rest, value in _ours(conf):
        model, _, setting = rest.rpartition(".")  # A model's name may hold dots.
        if rest == "app":
            continue
        if setting in _SETTINGS and (not model or known is None or model in known):
            parse_options({setting: value}, prefix=".".join(filter(None, (PREFIX, model))) + ".", in_label=True)
            settings[model][setting] = value
        elif not rest or (_as_switch(value) is not None if known is None else rest in known):
            switches[rest] = parse_switch(key, value)
        else:
            names = [*(known or []), *([model] if known is None and model else [])]
            keys = ["app", *_SETTINGS, *names, *(f"{name}.{setting}" for name in names for setting in _SETTINGS)]
            raise UsageError(
                f"The conf key '{key}' is not known.{suggest(rest, keys, PREFIX + '.')} "
                f"After '{PREFIX}.' comes app, {', '.join(_SETTINGS)}"
                + (f", or a model that this app trains: {', '.join(models)}." if models else ".")
            )
    return Conf(switches, settings)


def wrapped_app(conf: Mapping[str, Any]) -> str:
    """The value of `ddp_ext.app`."""
    app = next((str(value).strip() for _, rest, value in _ours(conf) if rest == "app"), "")
    if not app:
        parse_conf(conf)  # A misspelling of the key is the better message.
        raise UsageError(
            f"The wrapper app needs to know which app to run. Add `--conf {PREFIX}.app radiology` for an installed "
            f"sample app, or `--conf {PREFIX}.app FOLDER` for your own."
        )
    return app


def parse_switch(name: str, value: object) -> bool:
    switch = _as_switch(value)
    if switch is None:
        raise UsageError(f"{name} cannot be '{value}'.{suggest(clean(value), ('true', 'false'))} Use true or false.")
    return switch


def _as_switch(value: object) -> bool | None:
    try:
        return TypeAdapter(bool).validate_python(clean(value))
    except ValidationError:
        return None


def _ours(conf: Mapping[str, Any]) -> list[tuple[str, str, Any]]:
    """Each of our entries: its key as typed, what follows `ddp_ext.`, and its value."""
    entries = []
    for key, value in conf.items():
        head, _, rest = clean(key).partition(".")
        if head == PREFIX:
            entries.append((key, rest, value))
        elif head.startswith(PREFIX) or difflib.get_close_matches(head, [PREFIX], cutoff=0.8):
            rest = ".".join(filter(None, (head[len(PREFIX) + 1 :], rest)))
            raise UsageError(f"The conf key '{key}' is not known. Did you mean '{f'{PREFIX}.{rest}'.rstrip('.')}'?")
    return entries
