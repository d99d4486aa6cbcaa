"""Tokenizers that are Python files in the model's folder."""

import logging
import sys

import pytest

from launcher import InputError, build_tokenizer, load_config
from launcher.vocab.library import import_transformers
from tests.tokenizer.folders import copy, edit, read, run

CODE = """
import pathlib
from transformers import PreTrainedTokenizerFast

pathlib.Path({witness!r}).touch()
{imports}

class OwnTokenizer(PreTrainedTokenizerFast):
    {body}
"""
SHOUTS = "def encode(self, text, **options): return super().encode(text.upper(), **options)"


@pytest.fixture
def witness(tmp_path):
    """Exists once the folder's code has run."""
    return tmp_path / "ran"


@pytest.fixture
def with_code(tiny_model, tmp_path, witness, monkeypatch):
    import_transformers()
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        monkeypatch.delitem(sys.modules, name)

    def write(body="pass", imports=""):
        folder = copy(tiny_model, tmp_path / "model")
        (folder / "tokenization_own.py").write_text(CODE.format(witness=str(witness), imports=imports, body=body))
        edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "tokenization_own.OwnTokenizer"]})
        return folder

    return write


def test_a_custom_tokenizer_returns_tensors_and_saves_under_its_own_name(with_code, tiny_model, tmp_path):
    tokenizer = build_tokenizer(with_code(SHOUTS), trust_remote_code=True)
    ids = tokenizer.encode("Hello", return_tensors="ms")
    assert ids.asnumpy().tolist() == [build_tokenizer(tiny_model).encode("HELLO")]
    assert tokenizer.decode(ids[0]) == "HELLO"
    tokenizer.save_pretrained(tmp_path / "saved")
    assert read(tmp_path / "saved/tokenizer_config.json")["tokenizer_class"] == "OwnTokenizer"


def test_code_runs_with_trust_and_only_then(with_code, witness, tiny_model):
    folder = with_code()
    assert build_tokenizer(folder).encode("Hello") == build_tokenizer(tiny_model).encode("Hello")
    assert not witness.exists()

    tokenizer = build_tokenizer(load_config(None, {"pretrained_model_dir": str(folder), "trust_remote_code": True}))
    assert witness.exists()
    assert (type(tokenizer).__name__, tokenizer.padding_side) == ("OwnTokenizer", "left")


def test_code_that_changes_the_ids_has_no_stand_in(with_code, witness, tiny_model):
    folder = with_code(SHOUTS)
    with pytest.raises(InputError, match=r"(?s)tokenization_own.py.*trust_remote_code: True"):
        build_tokenizer(folder)
    assert not witness.exists()
    assert build_tokenizer(folder, trust_remote_code=True).encode("hi") == build_tokenizer(tiny_model).encode("HI")


def test_code_with_a_vocabulary_of_its_own_kind(with_code):
    folder = with_code()
    (folder / "tokenizer.json").rename(folder / "own.vocabulary")
    with pytest.raises(InputError, match=r"(?s)tokenization_own.py.*trust_remote_code: True"):
        build_tokenizer(folder)


def test_code_that_cannot_be_imported_falls_back_and_says_so(with_code, caplog):
    with caplog.at_level(logging.INFO):
        tokenizer = build_tokenizer(with_code(imports="import absent_package"), trust_remote_code=True)
    assert tokenizer.decode(tokenizer.encode("Hello")) == "Hello"
    assert "tokenization_own.py failed (ImportError" in caplog.text


def test_code_that_is_needed_and_cannot_be_imported(with_code):
    with pytest.raises(InputError, match="absent_package"):
        build_tokenizer(with_code(SHOUTS, "import absent_package"), trust_remote_code=True)


def test_no_tool_runs_the_code(with_code, witness, tmp_path, capsys):
    folder = with_code()
    assert run(capsys, "tokenizer", "check", folder)[0] == 0
    assert run(capsys, "tokenizer", "show", folder, "Hi")[0] == 0
    assert run(capsys, "tokenizer", "export", folder, "--output", tmp_path / "exported")[0] == 0
    assert run(capsys, "tokenizer", "add", folder, "<|x|>", "--output", tmp_path / "added")[0] == 0
    assert not witness.exists()


def test_glm4_needs_neither_its_code_nor_torch(fixtures, tmp_path):
    folder = copy(fixtures / "tokenizers/glm4", tmp_path)
    (folder / "tokenization_chatglm.py").write_text(
        "import absent_torch\nclass ChatGLM4Tokenizer:\n  def _tokenize(): ..."
    )
    for trust in (False, True):
        assert build_tokenizer(folder, trust_remote_code=trust).encode("你好") == [151331, 151333, 109377]
