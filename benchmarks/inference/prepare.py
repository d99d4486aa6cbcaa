"""The peers' environments and every engine's copy of the models, each made once."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from launcher.checkpoint.folder import find_folder
from launcher.files import atomic, cache_folder
from tests.models import write_model

WORK = cache_folder() / "benchmarks"
# llama-cpp-python compiles llama.cpp for this CPU. OpenVINO's exporter pins an older transformers, so it lives apart.
PACKAGES = {
    "torch": ["torch==2.13.0", "transformers>=5", "peft", "datasets", "llama-cpp-python"],
    "openvino": ["torch==2.13.0", "openvino-genai", "optimum-intel[openvino]", "nncf"],
}
QWEN3 = {"vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
QWEN3 |= {"max_position_embeddings": 40960, "rope_theta": 1e6, "eos_token_id": 151645}
SHAPES = {
    "Q06": QWEN3 | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16},
    "Q4B": QWEN3 | {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32},
}


def run(*command):
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)


def python_with(peer, work):
    folder = work / f"{peer}-environment"
    python = folder / "bin/python"
    if not (folder / "ready").exists():
        run(sys.executable, "-m", "venv", folder)
        run(python, "-m", "pip", "install", "--quiet", *PACKAGES[peer])
        if peer == "openvino":
            run(python, "-m", "pip", "uninstall", "--quiet", "--yes", "torchvision")  # its wheel rejects a CPU torch
            run(folder / "bin/opt_in_out", "--opt_out")
        (folder / "ready").touch()
    return python


def random_model(name, tokenizer, work):
    """Qwen3's shape and tokenizer, with random weights."""
    if not (work / name).exists():
        with atomic(work / name) as draft:
            write_model(draft, shards=4 if name == "Q4B" else 1, **SHAPES[name])
            for file in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
                shutil.copyfile(find_folder(tokenizer, "--tokenizer") / file, draft / file)
    return work / name


def gguf(model, name, int8, work):
    file = work / f"{name}-{'q8_0' if int8 else 'bf16'}.gguf"
    if not file.exists():
        run(
            sys.executable,
            "-m",
            "launcher",
            "export",
            "gguf",
            model,
            "--output",
            file,
            "--type",
            file.stem.rpartition("-")[2],
        )
    return file


def openvino_model(model, name, int8, work):
    folder = work / f"{name}-openvino-{'int8' if int8 else 'fp16'}"
    if not folder.exists():
        exporter = python_with("openvino", work).with_name("optimum-cli")
        with atomic(folder) as draft:
            options = ["--task", "text-generation-with-past", "--weight-format", folder.name.split("-")[2]]
            run(exporter, "export", "openvino", "--model", model, *options, draft)
    return folder


def parameters(model: Path):
    """The weights that a token goes through: those of the layers, and those of the output matrix."""
    config = json.loads((model / "config.json").read_text())
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    widths = (
        2 * head * (config["num_attention_heads"] + config["num_key_value_heads"]) + 3 * config["intermediate_size"]
    )
    return config["num_hidden_layers"] * widths * config["hidden_size"], config["vocab_size"] * config["hidden_size"]
