"""The command line of a template's script, and the config that it amounts to."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile
from pathlib import Path
from typing import Any

import yaml
from fire.parser import DefaultParseValue
from monai.bundle import ConfigParser

from monai_ddp_ext.errors import UsageError

_CONFIG_FILE = "config_file"


@dataclass(frozen=True)
class Command:
    """`words` is the script and what follows it, such as "run". `flags` holds each `--key=text`."""

    words: tuple[str, ...]
    flags: Mapping[str, str]

    @classmethod
    def training(cls, algo_folder: Path, params: Mapping[str, Any]) -> "Command":
        """Build the command as MONAI does, but keep lists as lists: MONAI turns them into strings."""
        files = sorted(path for path in algo_folder.glob("configs/[!.]*") if path.name.endswith(("yaml", "json")))
        command = cls((str(algo_folder / "scripts" / "train.py"), "run"), {}).reading(files)
        return replace(command, flags={**command.flags, **{key: str(value) for key, value in params.items()}})

    @classmethod
    def parse(cls, argv: Sequence[str]) -> "Command":
        """Leaves out what comes before the script: variables and an interpreter."""
        words: list[str] = []
        flags: dict[str, str] = {}
        for argument in dropwhile(lambda word: not word.endswith(".py"), argv):
            if argument.startswith("--"):
                key, equals, text = argument[2:].partition("=")
                flags[key] = text if equals else "True"
            elif flags:
                flags[key] = argument
            else:
                words.append(argument)
        if not words:
            raise UsageError(f"This template's command names no Python script to supervise: {shlex.join(argv)}")
        return cls(tuple(words), flags)

    @property
    def argv(self) -> list[str]:
        return [*self.words, *(f"--{key}={text}" for key, text in self.flags.items())]

    @property
    def script(self) -> Path:
        return Path(self.words[0])

    @property
    def files(self) -> list[Path]:
        named = DefaultParseValue(self.flags.get(_CONFIG_FILE, ""))
        return [Path(name) for name in (named.split(",") if isinstance(named, str) else named) if name]

    def reading(self, files: Sequence[Path]) -> "Command":
        names = [file.as_posix() for file in files]
        return self.setting({_CONFIG_FILE: names if any("," in name for name in names) else ",".join(names)})

    def setting(self, values: Mapping[str, Any]) -> "Command":
        """A copy with these values as its last flags, so that they override the others."""
        kept = self.without(list(values)).flags
        return replace(self, flags={**kept, **{key: repr(value) for key, value in values.items()}})

    def without(self, keys: Sequence[str]) -> "Command":
        return replace(self, flags={key: text for key, text in self.flags.items() if key not in keys})

    def config(self, with_flags: bool = True) -> ConfigParser:
        try:
            parser = ConfigParser(ConfigParser.load_config_files([str(file) for file in self.files]))
        except (OSError, ValueError, yaml.YAMLError) as failure:
            raise UsageError(f"The configs of {self.script} cannot be read: {failure}") from None
        for key, text in self.without([_CONFIG_FILE]).flags.items() if with_flags else ():
            try:
                parser[key] = DefaultParseValue(text)
            except (KeyError, IndexError, TypeError, ValueError):
                continue  # the template reports a bad key itself
        return parser
