"""A cache that holds only some cases. Each test runs in a process of its own, since the patch stays."""

import gc
import pickle
import weakref

import monai.data.dataset
import pytest
import torch
from monai.data import CacheDataset, SmartCacheDataset
from monai.transforms import Compose, RandFlipd, Rotated, Transform

from monai_ddp_ext.memory.worker import cache, current
from tests.ddp.running import ranks

pytestmark = pytest.mark.end_to_end
CASES = [{"case": number} for number in range(8)]


class Load(Transform):
    def __init__(self, edge=6):
        self.edge, self.loaded = edge, []

    def __call__(self, case):
        self.loaded.append(case["case"])
        generator = torch.Generator().manual_seed(case["case"])
        return {"image": torch.rand(1, self.edge, self.edge, generator=generator)}


def epochs(kind, **settings):
    transform = Compose([Load(), Rotated("image", 0.3), RandFlipd("image", 0.5)], lazy=True).set_random_state(0)
    dataset, images = kind(CASES, transform, progress=False, **settings), []
    for _ in range(3):
        images += [case["image"].as_tensor() for case in map(dataset.__getitem__, range(len(dataset)))]
        if kind is SmartCacheDataset:
            dataset.update_cache()
    if kind is SmartCacheDataset:
        dataset.shutdown()
    return dataset, torch.stack(images)


@pytest.mark.parametrize("share", [0.5, 0])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [(CacheDataset, {"hash_as_key": True}), (SmartCacheDataset, {"cache_num": 4, "replace_rate": 0.5})],
)
@ranks(1)
def test_a_cache_that_is_cut_gives_the_same_cases(rank, use, kind, settings, share):
    stock, expected = epochs(kind, **settings)
    use(ram_share=share)
    cache.install(monai.data.dataset)
    dataset, images = epochs(kind, **settings)
    assert torch.equal(images, expected)
    assert sum(isinstance(held, dict) for held in dataset._cache) == share * len(stock)


@ranks(1)
def test_a_cache_that_fits_is_monais_own(rank, use):
    stock = CacheDataset(CASES, Load(), progress=False)
    use()
    cache.install(monai.data.dataset)
    dataset = CacheDataset(CASES, Load(), progress=False)
    assert type(dataset._cache) is list and vars(dataset).keys() == vars(stock).keys() and not current.changes


@ranks(1)
def test_one_that_is_cut_goes_to_a_spawned_worker_and_is_freed_at_once(rank, use):
    use(ram_share=0.5)
    cache.install(monai.data.dataset)
    dataset = CacheDataset(CASES, load := Load(), progress=False)
    assert load.loaded == [0, 1, 2, 3]
    assert torch.equal(pickle.loads(pickle.dumps(dataset))[7]["image"], dataset[7]["image"])
    gc.disable()
    alive = weakref.ref(dataset)
    del dataset
    assert alive() is None


@pytest.mark.parametrize("is_ours", [False, True])
@pytest.mark.parametrize("settings", [{}, {"runtime_cache": True}])
@ranks(1)
def test_under_a_limit_of_the_process_it_caches_what_fits_and_says_so_once(rank, use, caplog, settings, is_ours):
    import resource

    import psutil

    def fill():
        """Cases of 36 MiB. malloc gives smaller ones from a heap, whose gaps vary from run to run."""
        dataset = CacheDataset(CASES * 3, Load(edge=3072), progress=False, copy_cache=False, **settings)
        assert all(dataset[number]["image"].shape == (1, 3072, 3072) for number in range(24))
        return dataset

    limit = psutil.Process().memory_info().data + 650 * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))
    if not is_ours:
        with pytest.raises(RuntimeError):
            fill()
        return
    use()
    cache.install(monai.data.dataset)
    datasets = [fill(), fill()]
    assert 5 <= sum(isinstance(held, dict) for held in datasets[0]._cache) < 19
    assert caplog.text.count("would take about 864 MiB") == 1
