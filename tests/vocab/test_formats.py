"""Folders with a bare vocabulary and no tokenizer.json."""

import base64
import subprocess
import sys

import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models

from launcher import InputError, build_tokenizer
from launcher.tokenizer.tools.export import export_tokenizer
from launcher.vocab.families import LLAMA3_PATTERN
from launcher.vocab.formats import BYTE_SPELLING, with_joined_merges
from launcher.vocab.special import stop_ids
from tests.commands import environment
from tests.tokenizer.folders import LFS_POINTER, TEXTS, copy, cut, edit, read, vectors, write_sentence_piece


def write_ranks(pieces, folder):
    """Byte-level pieces in tiktoken's format."""
    to_bytes = {letter: byte for byte, letter in BYTE_SPELLING.items()}
    lines = [f"{base64.b64encode(p.translate(to_bytes).encode('latin-1')).decode()} {n}\n" for p, n in pieces.items()]
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.model").write_text("".join(lines))
    return folder


def passes_vectors(tokenizer, fixtures, name):
    return all(tokenizer.encode(text, add_special_tokens=False) == ids for text, ids in vectors(fixtures, name))


def test_qwen_from_vocab_and_merges_alone(fixtures, tmp_path):
    folder = copy(fixtures / "tokenizers/qwen3", tmp_path, "vocab.json", "merges.txt")
    tokenizer = build_tokenizer(folder)
    assert passes_vectors(tokenizer, fixtures, "qwen3")
    # DeepSeek's distils have these pieces too, with other special tokens, so none is assumed.
    assert tokenizer.eos_token is None
    with pytest.raises(InputError, match="no file names an end token"):
        stop_ids(folder, tokenizer)

    copy(fixtures / "tokenizers/qwen3", folder, "tokenizer_config.json")
    assert build_tokenizer(folder).encode("<think><|im_end|>") == [151667, 151645]
    cut(folder / "merges.txt", at_line=True)
    with pytest.raises(InputError, match=r"merges.txt: cut off"):
        build_tokenizer(folder)


def test_llama2_from_sentence_piece_alone(fixtures, tmp_path):
    tokenizer = build_tokenizer(copy(fixtures / "tokenizers/llama2", tmp_path, "tokenizer.model"))
    assert passes_vectors(tokenizer, fixtures, "llama2")
    assert tokenizer.encode("Hello!</s>") == [1, 15043, 29991, 2]


def test_llama3_from_tiktoken_alone(fixtures, tmp_path):
    full = fixtures / "tokenizers/llama3"
    tokenizer = build_tokenizer(write_ranks(read(full / "tokenizer.json")["model"]["vocab"], tmp_path))
    assert passes_vectors(tokenizer, fixtures, "llama3")
    assert tokenizer.encode("Hello") == [128000, 9906]
    assert tokenizer.get_added_vocab() == build_tokenizer(full).get_added_vocab()
    assert stop_ids(tmp_path, tokenizer) == {128001, 128008, 128009}


def test_glm4_agrees_with_tiktoken(fixtures):
    folder = fixtures / "tokenizers/glm4"
    lines = map(str.split, (folder / "tokenizer.model").read_text().splitlines())
    ranks = {base64.b64decode(piece): int(rank) for piece, rank in lines}
    reference = tiktoken.Encoding("glm4", pat_str=LLAMA3_PATTERN, mergeable_ranks=ranks, special_tokens={})
    tokenizer = build_tokenizer(folder)
    prose = (fixtures / "datasets/pretrain_zh_d2l.jsonl").read_text()[:50_000]
    for text in [prose, *(text for text, _ in vectors(fixtures, "llama3"))]:
        assert tokenizer.encode(text, add_special_tokens=False) == reference.encode(text)


def test_deepseek_from_vocab_and_merges_alone(fixtures, tmp_path):
    full = fixtures / "tokenizers/deepseek"
    export_tokenizer(full, tmp_path / "full")
    bare = build_tokenizer(copy(tmp_path / "full", tmp_path / "bare", "vocab.json", "merges.txt"))
    texts = [text for text, _ in vectors(fixtures, "llama3")]
    assert bare(texts) == build_tokenizer(full)(texts)


def test_smollm2_without_its_tokenizer_json(smollm2, tmp_path):
    bare = build_tokenizer(copy(smollm2, tmp_path, "vocab.json", "merges.txt", "tokenizer_config.json"))
    texts = [*TEXTS, "<|im_start|>a   12 b<|im_end|>"]
    assert bare(texts) == build_tokenizer(smollm2)(texts)


@pytest.fixture(
    scope="module",
    params=[{}, {"add_dummy_prefix": False}, {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True}],
)
def sentence_piece(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentence_piece")
    return write_sentence_piece(folder, **request.param), build_tokenizer(folder)


@given(text=st.text(" Helo wrdthasu;\r\n龘ａ"))
def test_sentence_piece_agrees_with_its_library(sentence_piece, text):
    reference, tokenizer = sentence_piece
    assert tokenizer.encode(text) == reference.encode(text, add_bos=True)


def test_mindspore_can_be_imported_after_a_sentence_piece_file_is_read(tmp_path):
    write_sentence_piece(tmp_path)
    variables = environment()
    variables.pop("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION")
    script = "from launcher import build_tokenizer; build_tokenizer('.'); import mindspore"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_unigram_model(tmp_path):
    reference = write_sentence_piece(tmp_path, model_type="unigram")
    assert build_tokenizer(tmp_path)(TEXTS)["input_ids"] == reference.encode(TEXTS, add_bos=True)


def test_user_defined_symbols(tmp_path):
    reference = write_sentence_piece(tmp_path, user_defined_symbols=["<sep>"])
    assert build_tokenizer(tmp_path).encode(" the<sep>user") == reference.encode(" the<sep>user", add_bos=True)


def test_legacy_false_puts_no_space_after_a_special_token(tmp_path):
    write_sentence_piece(tmp_path)
    assert "".join(build_tokenizer(tmp_path).tokenize(" the</s>the")) == "▁▁the</s>▁the"
    edit(tmp_path / "tokenizer_config.json", legacy=False)
    assert "".join(build_tokenizer(tmp_path).tokenize(" the</s>the")) == "▁▁the</s>the"


@pytest.mark.parametrize(("damage", "cause"), [(cut, "cut off"), (lambda path: path.write_text(LFS_POINTER), "LFS")])
def test_a_damaged_sentence_piece_file(tmp_path, damage, cause):
    write_sentence_piece(tmp_path)
    damage(tmp_path / "tokenizer.model")
    with pytest.raises(InputError, match=f"tokenizer.model.*{cause}"):
        build_tokenizer(tmp_path)


def test_a_bare_vocabulary_of_no_known_family_is_refused(tiny_model, tmp_path):
    export_tokenizer(tiny_model, tmp_path / "Qwen3")
    (tmp_path / "Qwen3/tokenizer.json").unlink()
    ranks = write_ranks(read(tmp_path / "Qwen3/vocab.json"), tmp_path / "Llama-3")
    for folder in (tmp_path / "Qwen3", ranks):
        with pytest.raises(InputError, match=r"tokenizer.json is missing.*300 pieces"):
            build_tokenizer(folder)
    (tmp_path / "Qwen3/merges.txt").unlink()
    with pytest.raises(InputError, match=r"merges.txt is missing"):
        build_tokenizer(tmp_path / "Qwen3")


@pytest.mark.parametrize("piece", ["b", '"', '",\n        "', "\\", "龘", " ", "b c", "#version"])
def test_joined_merges_load_as_the_same_tokenizer(piece):
    pieces = {text: number for number, text in enumerate(["a", piece, "aa", piece + "a", "a" + piece])}
    backend = Tokenizer(models.BPE(pieces, [(piece, "a"), ("a", "a"), ("a", piece)]))
    content = backend.to_str(pretty=True).encode()
    joined = with_joined_merges(content)
    assert (joined == content) == (" " in piece or piece == "#version")
    assert Tokenizer.from_buffer(joined).to_str() == backend.to_str()
