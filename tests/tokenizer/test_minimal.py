"""MinimalTokenizer must give what transformers' class gives for the same folder."""

import pytest

from launcher.tokenizer.fast import fast_tokenizer
from launcher.tokenizer.minimal import MinimalTokenizer
from launcher.vocab.definition import read_definition
from launcher.vocab.encoder import EDGE_CASES
from launcher.vocab.special import named_tokens
from tests.models import write_tokenizer


def results(tokenizer):
    """Of every public member. A new method fails the test until it has arguments here."""
    added = [str(token) for token in tokenizer.added_tokens_decoder.values()][:8]
    texts = ["", "a", EDGE_CASES, *(f"a {token} b{token}" for token in added)]
    encoded = [tokenizer.encode(text, add_special_tokens=adds) for text in texts for adds in (False, True)]
    return {
        "__call__": [tokenizer(texts, add_special_tokens=adds)["input_ids"] for adds in (False, True)],
        "encode": encoded,
        "get_vocab": tokenizer.get_vocab(),
        "convert_tokens_to_ids": [tokenizer.convert_tokens_to_ids(token) for token in ("a", "no such token", *added)],
        "convert_ids_to_tokens": [tokenizer.convert_ids_to_tokens(ids) for ids in (5, [], [0, 70])],
        "backend_tokenizer": [tokenizer.backend_tokenizer.decode(ids) for ids in encoded],
        "all_special_ids": set(tokenizer.all_special_ids),
        "special_tokens_map": named_tokens(tokenizer),
    }


def assert_same(folder):
    definition = read_definition(folder)
    minimal, fast = MinimalTokenizer(definition), fast_tokenizer(definition)
    expected = results(fast)
    assert results(minimal) == expected
    for name in dir(minimal):
        if not name.startswith("_") and name not in expected:
            assert getattr(minimal, name) == getattr(fast, name), name


def test_a_small_tokenizer(tmp_path):
    assert_same(write_tokenizer(tmp_path))


@pytest.mark.parametrize("name", ["deepseek", "glm4", "llama2", "llama3", "qwen3"])
def test_real_tokenizers(fixtures, name):
    assert_same(fixtures / "tokenizers" / name)
