"""Input past each stated limit, under caps on memory and time, and folders that are damaged in odd ways."""

import os

import pytest

from tests.commands import refusal
from tests.tokenizer.folders import copy, edit, read, run


@pytest.fixture
def folder(tiny_model, tmp_path):
    return copy(tiny_model, tmp_path / "model")


def exchanges(count, question="q"):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": "a"}] * count}


def refusal_to_preprocess(folder, row):
    edit(folder / "rows.jsonl", **row)
    handler = {"type": "ChatDataHandler", "too_long": "drop"}  # the turns that a cut removes are never rendered
    loader = {"path": "json", "data_files": "rows.jsonl", "handler": [handler]}
    edit(folder / "job.yaml", pretrained_model_dir=".", run_mode="preprocess", train_dataset={"data_loader": loader})
    return refusal("run", "--config", "job.yaml", cwd=folder)


def test_a_huge_vocabulary(folder):
    os.truncate(folder / "tokenizer.json", 5 * 10**9)
    assert "tokenizer.json: larger than 100,000,000 bytes" in refusal("tokenizer", "show", folder, "Hi")


@pytest.mark.parametrize(
    ("template", "cause"),
    [("a" * 200_001, "longer than 200,000 characters"), ("{{ 'abc' * 10**9 }}", "builds more than")],
    ids=["long", "greedy"],
)
def test_a_template_past_a_limit(folder, template, cause):
    edit(folder / "tokenizer_config.json", chat_template=template)
    assert cause in refusal_to_preprocess(folder, exchanges(1))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (exchanges(1001), "more than 2,000 messages"),
        (exchanges(1) | {"tools": "[" * 65 + "]" * 65}, "more than 64 levels"),
        (exchanges(100, "q" * 41_000), "over 200,000,000 characters"),
    ],
)
def test_a_conversation_past_a_limit(folder, row, cause):
    assert cause in refusal_to_preprocess(folder, row)


@pytest.mark.parametrize("name", ["tokenizer_config.json", "chat_template.jinja"])
def test_a_broken_link_is_not_taken_for_an_absent_file(folder, capsys, name):
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to("../../blobs/0123")
    status, _, err = run(capsys, "tokenizer", "show", folder, "Hi")
    assert status == 2 and f"{name}: " in err


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "absent"}}, "not a tokenizer file"),
        ({"model": {"type": "BPE", "vocab": {"b": 0}, "merges": []}}, "cannot encode"),
        ({"normalizer": {"type": "Precompiled", "precompiled_charsmap": None}}, "not a tokenizer file"),
    ],
)
def test_a_tokenizer_that_cannot_encode(folder, capsys, changes, cause):
    edit(folder / "tokenizer.json", **changes)
    status, _, err = run(capsys, "tokenizer", "show", folder, "Hi")
    assert status == 2 and cause in err


def test_a_stray_id_in_the_vocabulary(folder, tmp_path, capsys):
    model = read(folder / "tokenizer.json")["model"]
    edit(folder / "tokenizer.json", model=model | {"vocab": model["vocab"] | {"stray": 10**6}})
    status, _, err = run(capsys, "tokenizer", "export", folder, "--output", tmp_path / "new")
    assert (status, list(tmp_path.iterdir())) == (2, [folder])
    assert "far past the vocabulary" in err
