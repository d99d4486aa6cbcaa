import pytest
from tokenizers import models

from launcher import build_tokenizer
from launcher.vocab.special import stop_ids
from tests.tokenizer.folders import TEXTS, copy, edit, read, run, stock, write_sentence_piece

CHAT = [{"role": "user", "content": "Hi"}]


def export(capsys, folder, output):
    assert run(capsys, "tokenizer", "export", folder, "--output", output)[0] == 0
    return output


@pytest.mark.parametrize("name", ["qwen3", "llama2", "llama3", "deepseek", "glm4"])
def test_stock_transformers_is_right_on_an_export(fixtures, tmp_path, capsys, name):
    ours = build_tokenizer(fixtures / "tokenizers" / name)
    theirs = stock(export(capsys, fixtures / "tokenizers" / name, tmp_path))
    texts = [*TEXTS, f"Hello!{ours.eos_token}"]
    assert theirs(texts)["input_ids"] == ours(texts)["input_ids"]
    assert theirs.batch_decode(theirs(TEXTS)["input_ids"], skip_special_tokens=True) == TEXTS
    assert theirs.apply_chat_template(CHAT, tokenize=False) == ours.apply_chat_template(CHAT, tokenize=False)
    assert (len(theirs), theirs.pad_token_id, theirs.eos_token_id) == (len(ours), ours.pad_token_id, ours.eos_token_id)


def test_vocab_and_merges_are_true_ones(tiny_model, tmp_path, capsys):
    export(capsys, tiny_model, tmp_path)
    model = read(tiny_model / "tokenizer.json")["model"]
    pieces, merges = models.BPE.read_file(str(tmp_path / "vocab.json"), str(tmp_path / "merges.txt"))
    assert (pieces, list(map(list, merges))) == (model["vocab"], model["merges"])
    assert stop_ids(tmp_path, build_tokenizer(tmp_path)) == {2}


def test_a_bare_sentence_piece_model_becomes_a_whole_folder(tmp_path, capsys):
    reference = write_sentence_piece(tmp_path / "bare")
    output = export(capsys, tmp_path / "bare", tmp_path / "whole")
    assert stock(output)(TEXTS)["input_ids"] == reference.encode(TEXTS, add_bos=True)
    assert (output / "tokenizer.model").exists()
    assert not (output / "vocab.json").exists()


def test_a_config_that_names_code_is_left_out_but_its_stop_ids_are_kept(tiny_model, tmp_path, capsys):
    folder = copy(tiny_model, tmp_path / "model")
    edit(folder / "config.json", auto_map={"AutoConfig": "configuration_own.OwnConfig"}, eos_token_id=0)
    output = export(capsys, folder, tmp_path / "out")
    assert not (output / "config.json").exists()
    assert stop_ids(output, build_tokenizer(output)) == {0, 2}


def test_named_templates_are_kept(tiny_model, tmp_path, capsys):
    folder = copy(tiny_model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("plain")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tools")
    assert stock(export(capsys, folder, tmp_path / "out")).chat_template == {"default": "plain", "tool_use": "tools"}


def test_the_source_is_never_written_over(tiny_model, capsys):
    status, _, err = run(capsys, "tokenizer", "export", tiny_model, "--output", tiny_model)
    assert status == 2
    assert "already exists" in err
