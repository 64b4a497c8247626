"""Which cases a `SmartCacheDataset` holds, as a part of a training's state."""

from collections.abc import Mapping
from typing import Any

from monai.data import SmartCacheDataset

from monai_ddp_ext.compat import monai as monai_compat


class CachedCases:
    def __init__(self, dataset: SmartCacheDataset) -> None:
        self._held = dataset

    @classmethod
    def of(cls, loader: Any) -> "dict[str, CachedCases]":
        """Nothing unless the loader's dataset replaces cases."""
        dataset = getattr(loader, "dataset", None)
        replaces = isinstance(dataset, SmartCacheDataset) and len(dataset) < len(dataset.data)
        return {"smart_cache": cls(dataset)} if replaces and monai_compat.SMART_CACHE.available(dataset) else {}

    def state_dict(self) -> dict[str, int]:
        return {"start": self._held._start_pos}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        dataset, count = self._held, len(self._held.data)
        if dataset._start_pos == state["start"] % count:
            return
        was_started = dataset.is_started()
        dataset.shutdown()
        dataset._start_pos, dataset._cache = (
            state["start"] % count,
            [],
        )  # Emptied first, so that memory holds one cache.
        dataset._cache = dataset._fill_cache([(state["start"] + number) % count for number in range(len(dataset))])
        dataset._compute_data_idx()
        if was_started:
            dataset.start()
