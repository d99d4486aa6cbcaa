"""Damaged model folders and interrupted exports."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from launcher.checkpoint.adapter import Adapter
from launcher.checkpoint.weights import INDEX, Weights
from launcher.cli.main import main
from launcher.config.sections.training import Lora
from launcher.models.spec import ModelSpec
from tests.commands import refusal
from tests.models import write_model, write_tokenizer

SHARD = "model-00001-of-00002.safetensors"
MERGED = ["export", "merged", "--output", "out", "--pretrained_model_dir", "model", "--adapter_dir", "model/adapter"]
GGUF = ["export", "gguf", "model", "--output", "out"]


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """A sound model with an adapter. No test may leave anything beside it."""
    monkeypatch.chdir(tmp_path)
    folder = write_model(write_tokenizer(Path("model")), shards=2)
    (folder / "generation_config.json").write_text("{}")
    Adapter.new(ModelSpec.read(folder), Lora(), seed=0).write(folder / "adapter")
    yield folder
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def change(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def replace_with(make):
    return lambda path: (path.unlink(), make(path))


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("config.json", lambda path: os.truncate(path, 10**11), "larger than 100,000,000 bytes"),
        ("config.json", lambda path: path.write_text('{"a":' * 10**6), "nested more than 200 levels"),
        ("config.json", lambda path: change(path, num_hidden_layers=10**9), "less than or equal to 1024"),
        ("config.json", replace_with(os.mkfifo), "not a file"),
        (INDEX, replace_with(lambda path: path.symlink_to("/dev/zero")), "not a file"),
        (SHARD, lambda path: (path.write_bytes((10**10).to_bytes(8, "little")), os.truncate(path, 10**11)), "header"),
    ],
    ids=["huge", "deep", "many layers", "pipe", "endless", "huge header"],
)
def test_a_file_past_a_limit_is_refused(model, name, damage, cause):
    damage(model / name)
    message = refusal(*MERGED)
    assert name in message
    assert cause in message


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "cut off": lambda path: path.write_bytes(path.read_bytes()[:-2]),
    "utf-16": lambda path: path.write_text("{}", encoding="utf-16"),
    "list": lambda path: path.write_text("[]"),
    "folder": replace_with(Path.mkdir),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "name",
    ["config.json", "generation_config.json", INDEX, SHARD, "adapter/adapter_config.json"],
)
def test_a_damaged_file_is_named(model, capsys, name, damage):
    DAMAGE[damage](model / name)
    assert main(MERGED) == 2
    assert name in capsys.readouterr().err


def test_a_broken_link_is_not_taken_for_a_file_that_the_model_lacks(model, capsys):
    replace_with(lambda path: path.symlink_to("../../blobs/1"))(model / "generation_config.json")
    assert main(MERGED) == 2
    assert "generation_config.json: a link to a file that is gone" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("config.json", "max_position_embeddings", 2**40),
        ("config.json", "rope_theta", 1e300),
        ("generation_config.json", "top_k", 2**40),
        ("generation_config.json", "temperature", "0.7"),
    ],
)
def test_a_number_that_gguf_cannot_hold_is_named(model, capsys, name, key, value):
    change(model / name, **{key: value})
    assert main(GGUF) == 2
    assert key in capsys.readouterr().err


def test_weights_that_overflow_their_new_type_are_not_written(model, capsys):
    save_file(dict(Weights(model)) | {"model.norm.weight": np.full(64, 1e5, np.float32)}, model / "model.safetensors")
    assert main([*MERGED, "--model.model_config.compute_dtype", "float16"]) == 2
    assert "model.norm.weight would hold NaN or infinity as float16" in capsys.readouterr().err


@pytest.mark.parametrize("command", [MERGED, GGUF], ids=["merged", "gguf"])
def test_an_export_that_is_terminated_while_it_writes_leaves_nothing(monkeypatch, command):
    def terminate(weights, name):
        assert any(Path().glob(".out.*.part"))
        assert callable(signal.getsignal(signal.SIGTERM)), "SIGTERM would end the test run"
        signal.raise_signal(signal.SIGTERM)

    real = Weights.__getitem__
    monkeypatch.setattr(Weights, "__getitem__", lambda *args: (real if "lora" in args[1] else terminate)(*args))
    with pytest.raises(SystemExit, match="143"):
        main(command)
