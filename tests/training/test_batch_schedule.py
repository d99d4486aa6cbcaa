import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher import load_config
from launcher.errors import InputError
from launcher.training.batch_schedule import BatchSchedule
from launcher.training.samples import Sample, micro_batches


def sample(number):
    return np.array([number, 1, 2, 2], np.int32), np.array([-100, 2, -100, -100], np.int32)


def schedule(rows, overrides):
    config = load_config(None, {"train_dataset.data_loader.data_files": "unread.jsonl"} | overrides)
    return BatchSchedule(config, [[sample(number) for number in row] for row in rows], [], vocab_size=100)


def numbers(samples):
    return [int(sample.ids[0]) for sample in samples]


def steps(schedule):
    return [numbers(schedule.samples(done)) for done in range(schedule.steps)]


def test_a_step_takes_batch_size_times_accumulation_rows():
    rows, settings = [[0, 1], [2], [3], [4, 5], [6]], {"batch_size": 2, "gradient_accumulation_steps": 2, "epochs": 2}
    assert steps(schedule(rows, settings)) == [[0, 1, 2, 3, 4, 5]] * 2
    assert steps(schedule(rows, settings | {"train_dataset.drop_remainder": False})) == [[0, 1, 2, 3, 4, 5], [6]] * 2


def test_each_epoch_has_every_row_in_an_order_of_its_own():
    settings = {"batch_size": 20, "epochs": 2, "train_dataset.data_loader.shuffle": True}
    first, second = steps(schedule([[number] for number in range(20)], settings))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(20))


def test_tokens_after_the_last_label_are_not_computed():
    assert schedule([[7]], {}).samples(0)[0].ids.tolist() == [7, 1]


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        ([], {}, "no sample has a label"),
        ([[1], [100]], {}, "token id 100"),
        ([[-1]], {}, "token id -1"),
        ([[1], [2]], {"batch_size": 3}, "2 rows do not fill one step of 3"),
    ],
)
def test_data_that_cannot_be_trained_on_is_refused(rows, overrides, message):
    with pytest.raises(InputError, match=message):
        schedule(rows, overrides)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=20), st.integers(1, 40))
def test_micro_batches_hold_every_token_once_and_stay_within_the_limit(lengths, limit):
    samples = [Sample(np.arange(length), np.arange(length)) for length in lengths]
    made = list(micro_batches(samples, limit))
    assert [token for one in made for token in one.tokens] == [token for ids, _ in samples for token in ids]
    assert all(len(one.tokens) <= limit or len(one.bounds) == 2 for one in made)
