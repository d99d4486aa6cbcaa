import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.engine.sampler import Sampler, largest
from launcher.engine.types import Request, Sampling
from launcher.errors import JobError
from tests.references.record_sampling import FILE, LOGITS, PROMPT, SETTINGS

DRAWS = 3000


def draw(logits, seed=0, prompt=(0,), **settings):
    return Sampler(Request(prompt, Sampling(**settings), seed)).choose(np.array(logits, np.float32))


def answer(logits, length, **settings):
    sampler, tokens = Sampler(Request([0], Sampling(**settings))), []
    for _ in range(length):
        tokens.append(sampler.choose(np.array(logits, np.float32)))
        sampler.record(tokens[-1])
    return tokens


@pytest.mark.parametrize(("settings", "reference"), list(zip(SETTINGS, json.loads(FILE.read_text()), strict=True)))
def test_tokens_follow_the_distribution_of_transformers(settings, reference):
    chances = np.zeros(len(LOGITS))
    chances[list(map(int, reference))] = list(reference.values())
    counts = np.bincount([draw(LOGITS, seed, PROMPT, **settings) for seed in range(DRAWS)], minlength=len(LOGITS))
    assert not counts[chances == 0].any()
    assert (abs(counts - DRAWS * chances) <= 4 * np.sqrt(DRAWS * chances) + 2).all()


def test_plain_temperature_reaches_the_whole_vocabulary():
    tokens = [draw(np.zeros(2500), seed, temperature=1.0) for seed in range(DRAWS)]
    assert abs(np.bincount(np.array(tokens) // 500) - DRAWS / 5).max() < 100


def test_presence_penalty_counts_the_answer_and_not_the_prompt():
    assert answer([3, 2.5, 2, 0], 4, presence_penalty=2.0) == [0, 1, 2, 0]


def test_frequency_penalty_grows_with_each_use():
    assert answer([3, 0.5, 0], 6, frequency_penalty=1.0) == [0, 0, 0, 1, 0, 2]


def test_logit_bias_is_added():
    assert answer([3, 2.5, 2], 1, logit_bias={0: -1, 2: 0.6}) == [2]


def test_stop_tokens_wait_for_min_new_tokens():
    assert answer([3, 2], 3, stop_ids=frozenset({0}), min_new_tokens=2) == [1, 1, 0]


def test_a_tiny_temperature_is_greedy():
    assert draw(LOGITS, temperature=1e-300, top_p=0.9) == LOGITS.argmax()


def test_damaged_logits_are_an_error_and_not_a_token():
    with pytest.raises(JobError, match="not finite"):
        draw([0, np.nan, 1])


@given(st.integers(1, 6000), st.integers(1, 400), st.sampled_from([5, 10**6]))
def test_largest_agrees_with_sorting(size, count, distinct):
    values, count = np.random.default_rng(size).integers(0, distinct, size).astype(np.float32), min(count, size)
    assert largest(values, count).tolist() == np.flatnonzero(values >= np.sort(values)[-count]).tolist()
