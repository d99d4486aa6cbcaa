import json

import pytest

from launcher.tokenizer.load import build_tokenizer
from launcher.tokenizer.tools.export import write_tokenizer
from tests.models import write_model
from tests.tokenizer.folders import LFS_POINTER, copy, cut, edit, run


@pytest.fixture
def folder(tiny_model, tmp_path):
    """A whole model folder, with vocab.json and merges.txt beside tokenizer.json."""
    write_tokenizer(build_tokenizer(tiny_model), tiny_model, copy(tiny_model, tmp_path))
    return tmp_path


def check(capsys, folder):
    status, out, _ = run(capsys, "tokenizer", "check", folder, "--json")
    report = json.loads(out)
    assert report["ok"] == (status == 0)
    assert all(finding["fix"] for finding in report["findings"])
    return status, report


def setting(name, **changes):
    return lambda folder: edit(folder / name, **changes)


def test_a_sound_folder(folder, capsys):
    status, report = check(capsys, folder)
    assert (status, report["findings"], report["tokens"], report["embedding_rows"]) == (0, [], 300, 320)
    assert report["stop_tokens"] == [{"id": 2, "token": "<|im_end|>"}]
    assert "This tokenizer is sound" in run(capsys, "tokenizer", "check", folder)[1]


@pytest.mark.parametrize(
    ("name", "family"),
    [("qwen3", "Qwen"), ("llama2", "Llama 2"), ("llama3", "Llama 3"), ("deepseek", "DeepSeek"), ("glm4", "GLM4")],
)
def test_real_folders_are_sound(fixtures, capsys, name, family):
    status, report = check(capsys, fixtures / "tokenizers" / name)
    assert (status, report["family"]) == (0, family)


def test_qwen3s_spare_rows_are_no_finding(fixtures, capsys):
    _, report = check(capsys, fixtures / "tokenizers/qwen3")
    assert (report["tokens"], report["embedding_rows"], report["findings"]) == (151669, 151936, [])


def test_llama2s_carriage_returns_are_listed(fixtures, capsys):
    _, report = check(capsys, fixtures / "tokenizers/llama2")
    ids = [found["id"] for found in report["line_break_pieces"] if "\r" in found["piece"]]
    assert (len(ids), ids[:2], ids[-1]) == (24, [2104, 3238], 30004)
    out = run(capsys, "tokenizer", "check", fixtures / "tokenizers/llama2")[1]
    assert "\r" not in out
    assert all(f" {number} " in out for number in ids)


@pytest.mark.parametrize(
    ("damage", "place", "cause"),
    [
        (lambda folder: (folder / "tokenizer.json").write_text(LFS_POINTER), "tokenizer.json", "LFS pointer"),
        (lambda folder: (folder / "model.safetensors").write_text(LFS_POINTER), "model.safetensors", "LFS pointer"),
        (lambda folder: cut(folder / "tokenizer.json"), "tokenizer.json", "cut off"),
        (lambda folder: cut(folder / "config.json"), "config.json", "cut off"),
        (lambda folder: cut(folder / "model.safetensors"), "model.safetensors", "cut off"),
        (lambda folder: [(folder / name).unlink() for name in ("tokenizer.json", "vocab.json")], "", "no vocabulary"),
        (lambda folder: write_model(folder, vocab_size=290), "", "300 tokens, but the embedding only 290 rows"),
        (lambda folder: write_model(folder, vocab_size=2000), "", "belongs to another model"),
        (setting("config.json", vocab_size=310), "config.json", "has 320 rows"),
        (setting("config.json", eos_token_id=50), "config.json", "ordinary piece"),
        (setting("generation_config.json", eos_token_id=[2, 151645]), "generation_config.json", "past the vocabulary"),
        (setting("generation_config.json", eos_token_id="2"), "generation_config.json", "must be an id"),
        (setting("tokenizer_config.json", add_bos_token=True), "tokenizer_config.json", "no bos_token"),
        (setting("tokenizer_config.json", chat_template="{% if %}"), "chat_template", "not valid Jinja"),
        (
            setting(
                "tokenizer_config.json", chat_template="{% for m in messages %}{{ m.content }}<|eot_id|>{% endfor %}"
            ),
            "chat_template",
            "<|eot_id|>",
        ),
        (setting("tokenizer.json", decoder=None), "", "comes back from its ids as"),
    ],
)
def test_what_gives_wrong_results_exits_1(folder, capsys, damage, place, cause):
    damage(folder)
    status, report = check(capsys, folder)
    errors = [finding for finding in report["findings"] if finding["severity"] == "error"]
    assert status == 1
    assert any(place in error["where"] and cause in error["cause"] for error in errors), errors
    assert cause in run(capsys, "tokenizer", "check", folder)[1]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "vocab.json").write_bytes((folder / "tokenizer.json").read_bytes()), "a copy of"),
        (lambda folder: (folder / "vocab.json").write_text('{"a": 7}'), "another model's"),
        (lambda folder: (folder / "tokenizer.model").write_text(LFS_POINTER), "LFS pointer"),
        (lambda folder: cut(folder / "merges.txt", at_line=True), "cut off"),
        (setting("generation_config.json", eos_token_id=0), "transformers runs past it"),
        (setting("tokenizer_config.json", pad_token="[PAD]"), "[PAD] has no row"),
    ],
)
def test_what_harms_only_other_tools_is_a_warning(folder, capsys, damage, cause):
    damage(folder)
    status, report = check(capsys, folder)
    assert status == 0
    assert [finding["severity"] for finding in report["findings"] if cause in finding["cause"]] == ["warning"]


def test_a_bos_that_saving_has_lost(fixtures, tmp_path, capsys):
    edit(copy(fixtures / "tokenizers/deepseek", tmp_path) / "tokenizer_config.json", add_bos_token=None)
    assert "start a text with BOS" in run(capsys, "tokenizer", "check", tmp_path)[1]


def test_no_such_folder(tmp_path, capsys):
    assert run(capsys, "tokenizer", "check", tmp_path / "absent")[0] == 2
