"""The peers' environments and every engine's copy of the models, each made once."""

import subprocess
import sys

from benchmarks.inference import gguf_files
from benchmarks.inference.models import random_model
from launcher.checkpoint.folder import find_folder
from launcher.files import atomic, cache_folder
from tests.models import SMOLLM2

WORK = cache_folder() / "benchmarks"
# llama-cpp-python compiles llama.cpp for this CPU. OpenVINO's exporter pins an older transformers, so it lives apart.
PACKAGES = {
    "torch": ["torch==2.13.0", "transformers>=5", "peft", "datasets", "llama-cpp-python"],
    "openvino": ["torch==2.13.0", "openvino-genai", "optimum-intel[openvino]", "nncf"],
}
REAL = {"SmolLM2": SMOLLM2, "SmolLM2-360M": SMOLLM2.replace("135M", "360M")}
QUANTIZE = """
import sys, llama_cpp as llama
settings = llama.llama_model_quantize_default_params()
settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{sys.argv[3].upper()}")
sys.exit(llama.llama_model_quantize(sys.argv[1].encode(), sys.argv[2].encode(), settings))
"""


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


def model_folder(name, tokenizer, work):
    return find_folder(REAL[name], weights=True) if name in REAL else random_model(name, tokenizer, work)


def gguf(model, name, precision, work):
    """llama.cpp quantizes the bfloat16 file itself."""
    kind = {"16-bit": "bf16", "int8": "q8_0", "int4": "q4_0"}[precision]
    file = work / f"{name}-{kind}.gguf"
    if file.exists():
        return file
    if kind == "bf16" and name not in gguf_files.ARCHITECTURES:
        run(sys.executable, "-m", "launcher", "export", "gguf", model, "--output", file)
        return file
    with atomic(file) as draft:
        if kind == "bf16":
            gguf_files.write_gguf(name, model, draft)
        else:
            run(python_with("torch", work), "-c", QUANTIZE, gguf(model, name, "16-bit", work), draft, kind)
    return file


def openvino_model(model, name, precision, work):
    kind = precision.replace("16-bit", "fp16")
    folder = work / f"{name}-openvino-{kind}"
    if not folder.exists():
        exporter = python_with("openvino", work).with_name("optimum-cli")
        with atomic(folder) as draft:
            options = ["--task", "text-generation-with-past", "--weight-format", kind]
            run(exporter, "export", "openvino", "--model", model, *options, draft)
    return folder
