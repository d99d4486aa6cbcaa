"""MindFormers' own tokenizers, through the real library."""

import subprocess
import sys
from importlib.util import find_spec

import pytest
import yaml

from launcher import InputError, build_tokenizer, load_config
from tests.commands import environment
from tests.tokenizer.folders import write_sentence_piece

SCRIPT = """
from launcher import InputError, build_tokenizer, load_config
from launcher.vocab.special import stop_ids

config = load_config("job.yaml")
tokenizer = build_tokenizer(config)
print(type(tokenizer).__module__.split(".")[0], tokenizer.padding_side, *stop_ids(None, tokenizer))
print(tokenizer.encode("Hello world"))
ids = tokenizer(["Hello world", "the"], padding=True, return_tensors="ms")["input_ids"]
assert type(ids).__name__ == "Tensor"
assert tokenizer.batch_decode(ids, skip_special_tokens=True) == ["Hello world", "the"]
assert type(tokenizer.pad(tokenizer(["Hello world", "the"]), return_tensors="ms")["input_ids"]) is type(ids)
assert tokenizer.decode(tokenizer.encode("the", return_tensors="ms").reshape(-1), skip_special_tokens=True) == "the"
for name in ("LlamaTokeniser", "ChatGLM4Tokenizer"):
    try:
        build_tokenizer(config.override({"processor.tokenizer.type": name}))
    except InputError as error:
        print(error.fix)
own = {"processor.tokenizer.type": "Own", "processor.tokenizer.auto_register": "own.Own", "register_path": "code"}
print(type(build_tokenizer(config.override(own))).__name__)
"""
OWN = """
from mindformers import LlamaTokenizer, MindFormerModuleType, MindFormerRegister

@MindFormerRegister.register(MindFormerModuleType.TOKENIZER)
class Own(LlamaTokenizer):
    pass
"""


@pytest.mark.skipif(not find_spec("mindformers"), reason="MindFormers is not installed")
def test_the_real_library_builds_it_and_leaves_nothing_behind(tmp_path):
    reference = write_sentence_piece(tmp_path)
    settings = {"type": "LlamaTokenizer", "vocab_file": "tokenizer.model", "padding_side": "right"}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({"processor": {"tokenizer": settings}}))
    (tmp_path / "code").mkdir()
    (tmp_path / "code/own.py").write_text(OWN)
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert done.stderr == ""
    assert done.stdout.splitlines() == [
        "mindformers right 2",
        str(reference.encode("Hello world", add_bos=True)),
        "did you mean LlamaTokenizer?",
        "check that the file is one for ChatGLM4Tokenizer",
        "Own",
    ]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["code", "job.yaml", "tokenizer.model"]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"use_legacy": True}, "needs processor.tokenizer"),
        ({"processor.tokenizer": {"type": "LlamaTokenizer", "vocab_file": "/no/file"}}, "vocab_file: there is no file"),
    ],
)
def test_a_legacy_config_that_lacks_something(tiny_model, keys, cause):
    with pytest.raises(InputError, match=cause):
        build_tokenizer(load_config(None, {"pretrained_model_dir": str(tiny_model), **keys}))
