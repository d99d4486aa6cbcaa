import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher import load_config
from launcher.backends.cpu.training.batch import Sample, passes
from launcher.backends.cpu.training.course import Course
from launcher.errors import InputError


def sample(number):
    return np.array([number, 1, 2, 2], np.int32), np.array([-100, 2, -100, -100], np.int32)


def course(rows, overrides):
    config = load_config(None, {"train_dataset.data_loader.data_files": "unread.jsonl"} | overrides)
    return Course(config, [[sample(number) for number in row] for row in rows], vocab_size=100)


def numbers(samples):
    return [int(sample.ids[0]) for sample in samples]


def steps(course):
    return [numbers(course.samples(done)) for done in range(course.steps)]


def test_a_step_takes_batch_size_times_accumulation_rows():
    rows, settings = [[0, 1], [2], [3], [4, 5], [6]], {"batch_size": 2, "gradient_accumulation_steps": 2, "epochs": 2}
    assert steps(course(rows, settings)) == [[0, 1, 2, 3, 4, 5]] * 2
    assert steps(course(rows, settings | {"train_dataset.drop_remainder": False})) == [[0, 1, 2, 3, 4, 5], [6]] * 2


def test_each_epoch_has_every_row_in_an_order_of_its_own():
    settings = {"batch_size": 20, "epochs": 2, "train_dataset.data_loader.shuffle": True}
    first, second = steps(course([[number] for number in range(20)], settings))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(20))


def test_tokens_after_the_last_label_are_not_computed():
    assert course([[7]], {}).samples(0)[0].ids.tolist() == [7, 1]


def test_the_same_samples_are_held_out_packed_or_not_and_no_copy_is_trained_on():
    twice = [*range(20), *range(20)]
    padded = course([[number] for number in twice], {"finetune.eval_split": 0.12})
    packed = course([twice[::-1][start::4] for start in range(4)], {"finetune.eval_split": 0.12})
    assert numbers(padded.held_out) == numbers(packed.held_out)
    assert len(padded.held_out) == 6
    assert {number for step in steps(packed) for number in step} == set(twice) - set(numbers(packed.held_out))


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        ([], {}, "no sample has a label"),
        ([[1], [100]], {}, "token id 100"),
        ([[-1]], {}, "token id -1"),
        ([[1], [2]], {"batch_size": 3}, "2 rows do not fill one step of 3"),
        ([[1], [2]], {"finetune.eval_split": 5}, "would hold out all 2"),
    ],
)
def test_data_that_cannot_be_trained_on_is_refused(rows, overrides, message):
    with pytest.raises(InputError, match=message):
        course(rows, overrides)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=20), st.integers(1, 40))
def test_passes_hold_every_token_once_and_stay_within_the_limit(lengths, limit):
    samples = [Sample(np.arange(length), np.arange(length)) for length in lengths]
    made = list(passes(samples, limit))
    assert [token for one in made for token in one.tokens] == [token for ids, _ in samples for token in ids]
    assert all(len(one.tokens) <= limit or len(one.bounds) == 2 for one in made)
