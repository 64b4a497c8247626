"""The Auto3DSeg integration: `algos(templates_dir)`, and the targets `SegresnetAlgo`, `DintsAlgo` and so on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monai_ddp_ext.auto3dseg.settings import parse_settings
from monai_ddp_ext.auto3dseg.templates import list_templates

__all__ = ["algos"]


def algos(
    templates_dir: str | Path, names: str | Sequence[str] | None = None, **settings: Any
) -> dict[str, dict[str, Any]]:
    """What `AutoRunner` and `BundleGen` take as `algos=`, to train the templates in a folder under the supervisor.

    Args:
        templates_dir: the folder that holds the templates, such as `algorithm_templates`.
        names: the templates to use. By default, all.
        settings: `gpus`, `workers`, `mode`, `store`, `resume`, `cases`, `memory`, `max_restarts` and `hang_timeout`.
            They are saved with each algo.

    Example::

        AutoRunner("work_dir", "input.yaml", algos=algos("algorithm_templates", gpus="2,3")).run()
    """
    given = parse_settings(settings)
    return {
        folder.name: {
            "_target_": f"{__name__}.{folder.name.capitalize()}Algo",
            "template_path": str(folder.parent),
            **given,
        }
        for folder in list_templates(templates_dir, names)
    }


def __getattr__(name: str) -> type:
    """Create `NameAlgo` on first use. The template's own class is added later, from an instance's `template_path`."""
    template = name.removesuffix("Algo")
    if template in ("", name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from monai_ddp_ext.auto3dseg.algo import SupervisedAlgo

    target = type(name, (SupervisedAlgo,), {"__module__": __name__, "_template": template})
    return globals().setdefault(name, target)
