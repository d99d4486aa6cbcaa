from functools import partial

import pytest

from launcher import build_tokenizer
from tests.data import examples


@pytest.fixture
def job(tiny_model, tmp_path):
    return partial(examples.job, tiny_model, tmp_path)


@pytest.fixture(scope="session")
def tokenizer(tiny_model):
    return build_tokenizer(tiny_model)
