"""The rows that each rank gets, worked out for any number of ranks in one process."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.rows import Counting, batches_of, numbered

import distnet as dn
from distnet.data import prefetch
from distnet.data.dataset import Dataset
from distnet.data.feed import Feed
from distnet.data.order import Order


def parts_of(dataset, batch_size, rank, size, epoch=0, place=0, micro=None):
    """For each batch, this rank's (place in the batch, row) pairs."""
    feed = Feed(dataset, Order(dataset, batch_size, 0, True, rank, size), size, micro, gathers=False)
    feed._block_places = 3 * feed._order.batch_size
    prepare = feed._prepare  # whether the next epoch's first rows are read before `close` is a matter of timing
    feed._prepare = lambda coming, start: prepare(coming, start) if coming == epoch else list
    batches = [
        [(part.first_row + at, int(part.arrays[0][at, 0])) for part in parts for at in range(len(part.numbers))]
        for parts in feed.batches(epoch, place)
    ]
    feed.close()
    return batches


def joined(ranks):
    batches = [sorted(itertools.chain(*parts)) for parts in zip(*ranks, strict=True)]
    assert all([place for place, _ in batch] == list(range(len(batch))) for batch in batches)
    return [[row for _, row in batch] for batch in batches]


@given(st.integers(1, 300), st.integers(1, 70), st.integers(1, 7), st.none() | st.integers(1, 40), st.integers(1, 70))
def test_batches_hold_every_row_once_whatever_the_ranks(rows, batch_size, size, chunk_rows, micro):
    dataset = Dataset(Counting(numbered(0, rows)[0], chunk_rows))
    alone = joined([parts_of(dataset, batch_size, 0, 1)])
    assert sorted(itertools.chain(*alone)) == list(range(rows))
    assert {len(batch) for batch in alone[:-1]} <= {batch_size}
    assert joined([parts_of(dataset, batch_size, rank, size, micro=micro) for rank in range(size)]) == alone
    assert joined([parts_of(dataset, batch_size, 0, 1, place=batch_size)]) == alone[1:]


@given(st.lists(st.integers(0, 90), min_size=1, max_size=9).filter(sum), st.integers(1, 50), st.booleans())
def test_shards_of_any_sizes_give_every_row_once_and_in_proportion(sizes, batch_size, is_chunked):
    edges, ranks = np.cumsum([0, *sizes]), []
    for rank, size in enumerate(sizes):
        dataset = Dataset(dn.LocalShard(Counting(numbered(*edges[rank : rank + 2])[0], 7 if is_chunked else None)))
        dataset.shard_sizes, dataset.rows = sizes, sum(sizes)
        ranks.append(parts_of(dataset, batch_size, rank, len(sizes)))
        for own in ranks[-1][:-1]:
            assert abs(len(own) - batch_size * size / sum(sizes)) < 4
    batches = joined(ranks)
    assert sorted(itertools.chain(*batches)) == list(range(sum(sizes)))
    assert {len(batch) for batch in batches[:-1]} <= {batch_size}


@pytest.mark.parametrize("size", [1, 3, 8, 64])
def test_each_chunk_is_read_about_once_an_epoch(size):
    x, chunks = Counting(numbered(0, 64_050)[0], 50), 1281
    for rank in range(size):
        parts_of(Dataset(x), 1024, rank, size)
    assert chunks <= x.chunks_read() < 1.2 * chunks


def test_later_epochs_read_no_more_than_the_first():
    x, y = (Counting(array, rows) for array, rows in zip(numbered(0, 20_000), (100, 3000), strict=True))
    batches_of(x, y, batch_size=500, epochs=6)
    assert x.chunks_read() <= 7 * 200 + 1  # with the rows fetched for an epoch that never came
    assert y.chunks_read() <= 7 * 7 + 1


@pytest.mark.parametrize("cache_bytes", [0, 50_000])
def test_large_chunks_are_mixed_a_few_at_a_time_and_still_read_about_once(cache_bytes, monkeypatch):
    monkeypatch.setattr(prefetch, "_CACHE_BYTES", cache_bytes)
    x = Counting(numbered(0, 40_100)[0], 500)
    assert sorted(itertools.chain(*joined([parts_of(Dataset(x), 64, 0, 1)]))) == list(range(40_100))
    assert x.chunks_read() < 1.3 * 81


def test_batches_of_a_class_sorted_store_are_mixed_and_new_each_epoch():
    x, y = numbered(0, 30_000)
    batches = np.array(batches_of(Counting(x, 300), y, batch_size=100, epochs=2))
    counts = np.array([np.bincount(batch // 3000, minlength=10) for batch in batches])
    assert (counts > 0).sum(1).mean() > 9
    assert counts.max() < 35
    first, second = (np.argsort(epoch.ravel()) for epoch in np.split(batches, 2))
    assert abs(np.corrcoef(first // 100, second // 100)[0, 1]) < 0.2
    assert np.mean(np.diff(first // 100) == 0) < 0.1  # neighbours in the file seldom share a batch
