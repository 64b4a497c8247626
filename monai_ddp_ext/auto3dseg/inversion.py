"""Keep predictions right when a template maps them back onto the original image.

Templates do that by inverting the image's transforms. MONAI 1.6 also inverts `NormalizeIntensity`, and so scales
probabilities by the image's statistics, or fails because they have more channels than the image.
"""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import cache, wraps
from typing import Any

from monai.transforms import NormalizeIntensity

from monai_ddp_ext import patches

_in_template: ContextVar[bool] = ContextVar("monai_ddp_ext_in_template", default=False)


def invert_geometry_only() -> None:
    """Make `NormalizeIntensity.inverse` leave values unchanged, from now on and in this thread only."""
    _adapt()
    _in_template.set(True)


def inverting_geometry_only(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that the same holds only while it runs. Use this in the user's own process."""

    def run(*args: Any, **kwargs: Any) -> Any:
        invert_geometry_only()
        return function(*args, **kwargs)

    return lambda *args, **kwargs: copy_context().run(run, *args, **kwargs)


@cache
def _adapt() -> None:
    if stock := getattr(NormalizeIntensity, "inverse", None):

        @wraps(stock)
        def inverse(self: Any, data: Any) -> Any:
            if not _in_template.get():
                return stock(self, data)
            self.pop_transform(data)
            return data

        patches.install("normalisation_inverse", setattr, NormalizeIntensity, "inverse", inverse)
