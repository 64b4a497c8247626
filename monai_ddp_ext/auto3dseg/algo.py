"""What all our targets add to their template's own algo class."""

import os
import shlex
import subprocess
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from monai.apps.auto3dseg import BundleAlgo, export_bundle_algo_history
from monai.bundle import ConfigParser
from monai.utils import AlgoKeys

from monai_ddp_ext.auto3dseg import ensembling, templates
from monai_ddp_ext.auto3dseg.command import Command
from monai_ddp_ext.auto3dseg.fingerprint import unfinished
from monai_ddp_ext.auto3dseg.inversion import inverting_geometry_only
from monai_ddp_ext.auto3dseg.placement import merged, place
from monai_ddp_ext.auto3dseg.settings import parse_settings, split_params
from monai_ddp_ext.auto3dseg.training import run_script
from monai_ddp_ext.compat import monai as monai_compat
from monai_ddp_ext.devices import inventory, within_reach
from monai_ddp_ext.errors import TrainingFailed, UsageError
from monai_ddp_ext.options import Options
from monai_ddp_ext.training.record import RECORD_FILE

FORMAT = 1
_STATE_KEY = "ddp_ext"


class SupervisedAlgo(BundleAlgo):
    """An instance also becomes one of the template's own class, as soon as that is found.

    A saved algo may outlive its `template_path`, and then uses the copy of the template in its own folder.

    Args:
        template_path: the folder that holds the templates.
        settings: as for `algos`.
    """

    _template = ""
    _target: "type[SupervisedAlgo] | None" = None  # this class as it was without the template's
    _overrides: Mapping[str, Any] = {}
    device_setting: dict[str, Any]

    def __init__(self, template_path: str | Path | None = None, **settings: Any) -> None:
        self._settings = parse_settings(settings)
        root = os.path.abspath(os.path.expanduser(template_path)) if template_path else None
        for folder in templates.templates_in(Path(root)) if root else ():
            if folder.name.lower() == self._template.lower():
                self._become(folder)
        super().__init__(root)
        ensembling.allow_cpu_workers()

    def pre_check_skip_algo(self, *args: Any, **kwargs: Any) -> Any:
        self._need_template()
        return super().pre_check_skip_algo(*args, **kwargs)

    def export_to_disk(self, *args: Any, **kwargs: Any) -> Any:
        self._need_template()
        return super().export_to_disk(*args, **kwargs)

    def train(
        self,
        train_params: Mapping[str, Any] | None = None,
        device_setting: Mapping[str, Any] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> subprocess.CompletedProcess[str]:
        """Train as the template does, under the supervisor. Raises `TrainingFailed` with the worker's own error."""
        monai_compat.ALGO.require()
        self._need_template()
        self._overrides, params = split_params(train_params)
        self.device_setting = merged(self.device_setting, device_setting or {})
        try:
            return super().train(params, *((None, *args) if args else ()), **kwargs)
        finally:
            del self._overrides

    def get_score(self, *args: Any, **kwargs: Any) -> Any:
        """MONAI takes an algo for trained if this returns, and a crash leaves scores in `progress.yaml`."""
        self._need_template()
        for state_dir in unfinished(Path(self.output_path)):
            raise TrainingFailed(
                f"The training in {self.output_path} did not finish, so it has no score. Train it again, or to use "
                f"it as it is, remove {state_dir / RECORD_FILE}."
            )
        return super().get_score(*args, **kwargs)

    def get_inferer(self, *args: Any, **kwargs: Any) -> Any:
        inferer = super().get_inferer(*args, **kwargs)
        inferer.infer = inverting_geometry_only(inferer.infer)
        return inferer

    def _create_cmd(self, train_params: Mapping[str, Any] | None = None) -> tuple[str, str]:
        if super()._create_cmd.__func__ is not BundleAlgo._create_cmd:
            return super()._create_cmd(train_params)
        return shlex.join(["python", *Command.training(self._folder, train_params or {}).argv]), ""

    def _run_cmd(self, cmd: str, devices_info: str = "") -> subprocess.CompletedProcess[str]:
        command = Command.parse(shlex.split(cmd))
        settings = {**self._current_settings(), **self._overrides}
        gpus = settings.pop("gpus", None)
        options = Options(**settings)
        placement = within_reach(place(inventory(), self.device_setting, gpus, options.workers))
        run_script(self._folder, command, placement, options, on_start=self._drop_saved_score)
        return subprocess.CompletedProcess(command.argv, 0)

    @property
    def _folder(self) -> Path:
        return Path(os.path.abspath(self.output_path))

    def _current_settings(self) -> dict[str, Any]:
        """A second run of AutoRunner generates no algos, but does save its input config again, with any edits."""
        if self.data_list_file and os.path.isfile(self.data_list_file):
            entries = ConfigParser.load_config_file(self.data_list_file).get("algos")
            entry = dict(entries.get(self.name) or {}) if isinstance(entries, dict) else {}
            if entry.pop("_target_", "").startswith(f"{type(self).__module__}."):
                return parse_settings({**entry, "template_path": None})
        return self._settings

    def _drop_saved_score(self) -> None:
        """The score saved after an earlier training would make this one count as trained, however it ends."""
        if any(self._folder.glob("algo_object.*")):
            export_bundle_algo_history([{AlgoKeys.ALGO: self}])

    def _need_template(self) -> None:
        if self._target:
            return
        places = [Path(self.template_path, self.name)] if self.template_path else []
        places += [self._folder] if self.output_path else []
        if folder := next(filter(templates.is_template, places), None):
            return self._become(folder)
        raise UsageError(
            f"There is no template '{self.name or self._template.lower()}' in template_path, which is "
            f"{self.template_path}. Give the folder that holds the templates, each with {templates.ALGO_FILE}."
        )

    def _become(self, template: Path) -> None:
        target: type = self._target or type(self)
        self.__class__ = _subclass(target, templates.stock_class(template))

    # MONAI 1.6 saves `state_dict` and the class's name. MONAI 1.5 pickles.

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), _STATE_KEY: self._saved_settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = dict(state)
        self._load_settings(state.pop(_STATE_KEY, None))
        # MONAI refuses more workers than GPUs, and so any algo that has trained on the CPU.
        devices = dict(state.get("device_setting", {}))
        count = {"n_devices": devices.pop("n_devices")} if "n_devices" in devices else {}
        super().load_state_dict({**state, "device_setting": devices})
        self.device_setting.update(count)

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name != "_settings"}
        return self._target or type(self), (self.template_path,), {**state, _STATE_KEY: self._saved_settings()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._load_settings(state.pop(_STATE_KEY))
        self.__dict__.update(state)

    def _saved_settings(self) -> dict[str, Any]:
        return {"format": FORMAT, **self._settings}

    def _load_settings(self, saved: Mapping[str, Any] | None) -> None:
        if saved:
            if (version := saved.get("format", FORMAT)) > FORMAT:
                raise UsageError(
                    f"This algo was saved in format {version}, and this version reads {FORMAT}. Upgrade monai-ddp-ext."
                )
            self._settings = parse_settings({**saved, "format": None})


@cache
def _subclass(target: type, stock: type) -> type:
    """Named as `target`, which is what MONAI saves."""
    return type(target.__name__, (target, stock), {"__module__": target.__module__, "_target": target})
