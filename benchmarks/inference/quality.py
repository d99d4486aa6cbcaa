"""Perplexity and KL divergence from float32. Run `python -m benchmarks.inference.quality ENGLISH CHINESE`.

Each argument is a file of documents with a `text` column, and gets a table of its own.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np

from launcher import build_tokenizer, load_config
from launcher.backends import load_backend
from launcher.checkpoint.folder import find_folder
from launcher.checkpoint.tensor_file import write_tensors
from launcher.checkpoint.weights import Weights
from launcher.data.records import read_records
from launcher.engine.batch import Batch, Span
from launcher.engine.blocks import blocks_for
from launcher.engine.sampler import log_normalizers
from tests.models import SMOLLM2

FLOAT32 = {"model.model_config.compute_dtype": "float32"}
SETTINGS = {
    "float32": FLOAT32,
    "bfloat16": {},
    "int8": {"cpu.quantization": "int8"},
    "int4": {"cpu.quantization": "int4"},
}


def write_q4_0(model, file):
    """The model in float32, with the layers' matrices rounded by llama.cpp's own package. All else stays exact."""
    weights, kind = Weights(find_folder(model, weights=True)), gguf.GGMLQuantizationType.Q4_0

    def tensor(name):
        values = weights[name].astype(np.float32)
        return gguf.dequantize(gguf.quantize(values, kind), kind) if name.endswith("_proj.weight") else values

    write_tensors(file, weights.shapes, dict.fromkeys(weights, np.dtype(np.float32)), tensor)
    return str(file)


def report(models, tokenizer, documents, tokens, longest):
    count, losses, divergences = 0, np.zeros(len(models)), np.zeros(len(models))
    for record in read_records(documents):
        ids = tokenizer.encode(record.fields["text"])[: min(longest, tokens - count + 1)]
        if len(ids) < 2:
            continue
        batch = Batch([Span(ids[:-1], 0, range(blocks_for(len(ids) - 1)), logit_rows=len(ids) - 1)])
        for number, model in enumerate(models.values()):
            logits = model.forward(batch)
            logprobs = logits - log_normalizers(logits)[:, None].astype(np.float32)
            if number == 0:
                exact, probabilities = logprobs, np.exp(logprobs)
            losses[number] -= logprobs[np.arange(len(logprobs)), ids[1:]].sum()
            divergences[number] += (probabilities * (exact - logprobs)).sum()
        if (count := count + len(ids) - 1) >= tokens:
            break
    print(f"\n| {documents.name}, {count:,} tokens | Perplexity | Over float32 | Mean KL from float32 | Over Q4_0's |")
    print("|---|---|---|---|---|")
    for name, loss, divergence in zip(models, losses / count, divergences / count, strict=True):
        excess, ratio = np.expm1(loss - losses[0] / count), divergence * count / divergences[-1]
        print(f"| {name} | {np.exp(loss):.3f} | {excess:+.2%} | {divergence:.3g} | {ratio:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("documents", type=Path, nargs="+")
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--tokens", type=int, default=20_000, help="from each file")
    parser.add_argument("--longest", type=int, default=1024, help="tokens from one document")
    options = parser.parse_args()

    tokenizer = build_tokenizer(options.model)
    job = {"pretrained_model_dir": str(find_folder(options.model, weights=True)), "context.device_target": "CPU"}
    with TemporaryDirectory() as folder:
        q4_0 = FLOAT32 | {"load_checkpoint": write_q4_0(options.model, Path(folder, "model.safetensors"))}
        settings = SETTINGS | {"Q4_0, simulated": q4_0}
        models = {
            name: load_backend(load_config(None, job | keys), len(tokenizer)).model for name, keys in settings.items()
        }
    for documents in options.documents:
        report(models, tokenizer, documents, options.tokens, options.longest)


if __name__ == "__main__":
    main()
