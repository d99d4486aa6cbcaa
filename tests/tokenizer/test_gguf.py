"""GGUF files, read back with the gguf package and run by llama.cpp's own server."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection

import gguf
import numpy as np
import pytest

from launcher import LLM, build_tokenizer, load_config
from launcher.checkpoint.weights import Weights
from tests.models import CHATML, write_model, write_tokenizer
from tests.tokenizer.folders import TEXTS, copy, edit, run, vectors, write_sentence_piece

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp's llama-server is not on PATH")
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
QWEN2 = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "head_dim": None}
MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}


def export(capsys, folder, path, *options):
    status, _, err = run(capsys, "export", "gguf", folder, "--output", path, *options)
    assert status == 0, err
    return path


@contextmanager
def llama_cpp(path, tmp_path_factory):
    """Yields a function that posts to a llama.cpp server, which listens on a socket file of its own."""
    address = str(tmp_path_factory.mktemp("s") / "s.sock")

    def post(route, **body):
        connection = HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.connect(address)
            connection.request("POST", route, json.dumps(body))
            return json.loads(connection.getresponse().read().decode(errors="replace"))

    def is_ready():
        with suppress(OSError):
            return "tokens" in post("/tokenize", content="a")

    command = ["llama-server", "-m", path, "--host", address, "-c", "256", "-t", "1", "-np", "1", "--no-warmup"]
    with path.with_suffix(".log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            deadline = time.monotonic() + 120
            while not is_ready():
                assert server.poll() is None, path.with_suffix(".log").read_text()[-2000:]
                assert time.monotonic() < deadline
                time.sleep(0.02)
            yield post
        finally:
            server.kill()


@pytest.mark.parametrize(("kind", "tolerance"), [("bf16", 0), ("Q8_0", 0.005)])
def test_tensors_and_template_read_back(tiny_model, tmp_path, capsys, kind, tolerance):
    file = gguf.GGUFReader(export(capsys, tiny_model, tmp_path / "tiny.gguf", "--type", kind))
    tensors, weights = {tensor.name: tensor for tensor in file.tensors}, Weights(tiny_model)
    down = tensors["blk.1.ffn_down.weight"]
    expected = weights["model.layers.1.mlp.down_proj.weight"].astype(np.float32)
    np.testing.assert_allclose(gguf.dequantize(down.data, down.tensor_type), expected, atol=tolerance, rtol=0)
    assert (down.tensor_type.name, len(tensors)) == (kind.upper(), len(weights))
    assert file.fields["tokenizer.chat_template"].contents() == CHATML
    assert len(file.fields["tokenizer.ggml.tokens"].data) == 320


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"vocab_size": 290}, "only 290 rows"),
        ({"model_type": "gemma"}, "gemma"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4, "beta_fast": 16}}, "YaRN"),
    ],
)
def test_what_llama_cpp_would_run_wrongly_is_refused(tmp_path, capsys, changes, cause):
    folder = write_model(write_tokenizer(tmp_path / "model"), **changes)
    status, _, err = run(capsys, "export", "gguf", folder, "--output", tmp_path / "model.gguf")
    assert (status, list(tmp_path.iterdir())) == (2, [folder])
    assert cause in err


def test_a_split_that_llama_cpp_has_no_name_for_is_refused(tiny_model, tmp_path, capsys):
    folder = copy(tiny_model, tmp_path / "model")
    no_split = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    edit(folder / "tokenizer.json", pre_tokenizer=no_split)
    assert "splits text in a way" in run(capsys, "export", "gguf", folder, "--output", tmp_path / "model.gguf")[2]


@needs_llama_cpp
def test_smollm2_in_llama_cpp(smollm2, tmp_path, tmp_path_factory, capsys):
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    llm = LLM(smollm2)
    [ours] = llm.generate([chat], max_new_tokens=24, do_sample=False)
    with llama_cpp(export(capsys, smollm2, tmp_path / "smollm2.gguf"), tmp_path_factory) as post:
        assert [post("/tokenize", content=text)["tokens"] for text in TEXTS] == llm.tokenizer(TEXTS)["input_ids"]
        theirs = post("/v1/chat/completions", messages=chat, max_tokens=24, temperature=0)
    assert "Paris" in ours.text
    assert theirs["choices"][0]["message"]["content"] == ours.text
    assert theirs["usage"]["prompt_tokens"] == ours.prompt_tokens


@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "family", "rows"), [("qwen3", {}, 151936), ("llama3", LLAMA, 128256), ("llama2", LLAMA, 32000)]
)
def test_real_tokenizers_pass_the_vectors_in_llama_cpp(
    fixtures, tmp_path, tmp_path_factory, capsys, name, family, rows
):
    folder = copy(fixtures / "tokenizers" / name, tmp_path / name)
    write_model(folder, vocab_size=rows, tie_word_embeddings=True, eos_token_id=None, **family)
    tokenizer = build_tokenizer(folder)
    with llama_cpp(export(capsys, folder, tmp_path / "model.gguf"), tmp_path_factory) as post:
        for text, ids in vectors(fixtures, name):
            assert post("/tokenize", content=text)["tokens"] == ids
        text = f"Hello!{tokenizer.eos_token}<think>"
        assert post("/tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode(text)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({}, "q8_0"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 128}}, "bf16"),
        (QWEN2 | {"rope_scaling": {"rope_type": "linear", "factor": 4}}, "bf16"),
        (
            LLAMA | {"rope_scaling": {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 32}},
            "bf16",
        ),
        (LLAMA | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, "bf16"),
        (MISTRAL | {"torch_dtype": "float32"}, "bf16"),
    ],
)
def test_llama_cpp_computes_what_we_compute(tmp_path, tmp_path_factory, capsys, changes, kind):
    folder = tmp_path / "model"
    write_sentence_piece(folder)
    write_model(folder, vocab_size=len(build_tokenizer(folder)), **changes)
    prompt = np.random.default_rng(0).integers(3, 300, 60).tolist()
    with llama_cpp(export(capsys, folder, tmp_path / "model.gguf", "--type", kind), tmp_path_factory) as post:
        # The bias only picks a token that is whole text, without which the server reports nothing.
        answer = post("/completion", prompt=prompt, n_predict=1, n_probs=8, logit_bias=[[100, 100]])
    likeliest = answer["completion_probabilities"][0]["top_logprobs"]
    llm = LLM(load_config(None, {"pretrained_model_dir": str(folder), "cpu.kernels": "mindspore"}))
    ours = [scores[-1] for scores in llm.score([[*prompt, token["id"]] for token in likeliest])]
    np.testing.assert_allclose([token["logprob"] for token in likeliest], ours, atol=0.08 if kind == "q8_0" else 0.03)


def test_a_full_disk_is_explained(tiny_model, tmp_path, capsys, monkeypatch):
    def write_short(writer, values):
        raise OSError("16384 requested and 8496 written")  # as NumPy's tofile words it

    monkeypatch.setattr("gguf.GGUFWriter.write_tensor_data", write_short)
    status, _, err = run(capsys, "export", "gguf", tiny_model, "--output", tmp_path / "model.gguf")
    assert (status, list(tmp_path.iterdir())) == (1, [])
    assert "free some space" in err
