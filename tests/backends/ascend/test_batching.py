from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from launcher.backends.ascend.batching import Capacity

CAPACITY = Capacity(context_length=100, batch_size=3, num_blocks=8, block_size=16)


def ends_of_next_batch(ends):
    return [row.end for row in CAPACITY.next_batch([SimpleNamespace(end=end) for end in ends])]


def test_like_lengths_run_together():
    assert ends_of_next_batch([10, 90, 12, 80, 9, 30]) == [10, 9, 12]


@given(st.lists(st.integers(1, 100), min_size=1))
def test_a_batch_starts_with_the_oldest_row_and_fits_the_cache(ends):
    batch = ends_of_next_batch(ends)
    assert batch[0] == ends[0]
    assert len(batch) <= 3
    assert sum((end + 15) // 16 for end in batch) <= 8
