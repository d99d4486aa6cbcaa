import copy
import pickle
import subprocess
import sys

import mindspore
import pytest

from launcher import InputError, build_tokenizer
from tests.commands import environment
from tests.models import CHATML
from tests.tokenizer.folders import edit, write_sentence_piece

TEXTS = ["Hello world", "the"]
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(params=["fast", "slow"])
def tokenizer(request, tmp_path):
    write_sentence_piece(tmp_path)
    edit(tmp_path / "tokenizer_config.json", chat_template=CHATML)
    return build_tokenizer(tmp_path, use_fast=request.param == "fast")


def values(result):
    if hasattr(result, "items"):
        return {key: values(value) for key, value in result.items()}
    assert isinstance(result, mindspore.Tensor)
    assert result.dtype == mindspore.int32
    return result.asnumpy().tolist()


def test_every_method_returns_tensors(tokenizer):
    padded = dict(tokenizer(TEXTS, padding=True))
    assert values(tokenizer(TEXTS, padding=True, return_tensors="ms")) == padded
    assert values(tokenizer([f"<s>{TEXTS[1]}", TEXTS[0]], padding=True, return_tensors="ms")).keys() == padded.keys()
    assert values(tokenizer.pad(tokenizer(TEXTS), return_tensors="ms")) == padded
    assert values(tokenizer.encode(TEXTS[0], return_tensors="ms")) == [tokenizer.encode(TEXTS[0])]
    ids = tokenizer.apply_chat_template(CHAT, return_dict=False)
    assert values(tokenizer.apply_chat_template(CHAT, return_dict=False, return_tensors="ms")) == [ids]
    assert values(tokenizer.apply_chat_template([CHAT], return_dict=True, return_tensors="ms"))["input_ids"] == [ids]
    assert isinstance(tokenizer.apply_chat_template(CHAT, tokenize=False, return_tensors="ms"), str)


def test_tensors_are_taken_back(tokenizer):
    ids = tokenizer(TEXTS, padding=True, return_tensors="ms").input_ids
    assert tokenizer.batch_decode(ids, skip_special_tokens=True) == TEXTS
    assert tokenizer.decode(token_ids=ids[0], skip_special_tokens=True) == TEXTS[0]
    assert tokenizer.convert_ids_to_tokens(ids[0][0]) == "<s>"
    rows = [{"input_ids": tokenizer.encode(text, return_tensors="ms")[0]} for text in TEXTS]
    assert values(tokenizer.pad(rows).input_ids) == values(ids)


def test_rows_of_different_lengths_need_padding(tokenizer):
    with pytest.raises(InputError, match="padding=True"):
        tokenizer(TEXTS, return_tensors="ms")


def test_copies_return_tensors_too(tokenizer):
    for other in (pickle.loads(pickle.dumps(tokenizer)), copy.deepcopy(tokenizer)):
        assert values(other.encode(TEXTS[0], return_tensors="ms")) == [tokenizer.encode(TEXTS[0])]


def test_mindspore_is_not_imported_until_it_is_asked_for(tiny_model):
    code = "import sys, launcher; t = launcher.build_tokenizer(sys.argv[1]); t.decode(t('a', return_tensors='np')"
    code += ".input_ids[0]); sys.exit('mindspore' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, tiny_model], env=environment(), check=True)
