"""What naming a failing case relies on."""

import multiprocessing.queues
import queue

import pytest
import torch
from monai.data import SmartCacheDataset

pytestmark = pytest.mark.end_to_end


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_come_in_the_order_of_next_index(workers, monkeypatch):
    from torch.utils.data.dataloader import _BaseDataLoaderIter

    asked, stock, reset = [], _BaseDataLoaderIter._next_index, _BaseDataLoaderIter._reset
    monkeypatch.setattr(_BaseDataLoaderIter, "_next_index", lambda self: asked.append(stock(self)) or asked[-1])
    monkeypatch.setattr(_BaseDataLoaderIter, "_reset", lambda *args, **kwargs: asked.clear() or reset(*args, **kwargs))
    data = list(range(9))
    loader = torch.utils.data.DataLoader(data, 2, shuffle=True, num_workers=workers, persistent_workers=bool(workers))
    assert iter(loader)._dataset is data
    batches = [batch.tolist() for batch in loader]
    if workers:
        loader._iterator._shutdown_workers()
    assert batches == asked


def test_a_smart_cache_counts_from_its_start_pos():
    dataset = SmartCacheDataset(list(range(6)), [], 0.5, cache_num=2, shuffle=False, progress=False)
    dataset.update_cache()
    assert dataset[0] == dataset._start_pos == 1
    dataset.shutdown()
    dataset._start_pos, dataset._cache = 3, dataset._fill_cache([3, 4])
    dataset._compute_data_idx()
    dataset.update_cache()
    assert list(dataset) == [4, 5]
    dataset.shutdown()


def test_a_cache_loads_through_load_cache_item():
    class Doubling(SmartCacheDataset):
        def _load_cache_item(self, index):
            return 2 * index

    dataset = Doubling(list(range(6)), [], 0.5, cache_num=2, shuffle=False, progress=False)
    assert dataset._fill_cache([4, 5]) == [8, 10] and dataset._replace_data_idx == [2]
    dataset._replace_cache_thread(0)
    assert dataset._replacements == [4]


def test_batches_are_stacked_in_shared_memory_only_with_worker_info(monkeypatch):
    from torch.utils.data._utils import worker

    assert not torch.utils.data.default_collate([torch.ones(2)]).is_shared()
    monkeypatch.setattr(worker, "_worker_info", object())
    assert torch.utils.data.default_collate([torch.ones(2)]).is_shared()


def test_what_a_queue_cannot_send_goes_to_on_queue_feeder_error(monkeypatch):
    dropped = queue.Queue()
    monkeypatch.setattr(multiprocessing.queues.Queue, "_on_queue_feeder_error", lambda *args: dropped.put(args[-1]))
    multiprocessing.Queue().put(item := lambda: None)
    assert dropped.get(timeout=30) is item
