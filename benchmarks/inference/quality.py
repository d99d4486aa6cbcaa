"""Perplexity and KL divergence from float32 on SmolLM2. Run `python -m benchmarks.inference.quality DOCUMENTS`."""

import sys
from pathlib import Path

import numpy as np

from launcher import build_tokenizer, load_config
from launcher.backends import load_backend
from launcher.data.records import read_records
from launcher.engine.batch import Batch, Span
from launcher.engine.blocks import blocks_for
from launcher.engine.sampler import log_normalizers
from tests.models import SMOLLM2

TOKENS, LONGEST = 20_000, 1024
SETTINGS = {
    "float32": {"model.model_config.compute_dtype": "float32"},
    "bfloat16": {},
    "int8": {"cpu.quantization": "int8"},
}


def main(documents):
    tokenizer, job = build_tokenizer(SMOLLM2), {"pretrained_model_dir": SMOLLM2, "context.device_target": "CPU"}
    models = [load_backend(load_config(None, job | keys), len(tokenizer)).model for keys in SETTINGS.values()]
    count, losses, divergences = 0, np.zeros(len(models)), np.zeros(len(models))
    for record in read_records(documents):
        ids = tokenizer.encode(record.fields["text"])[: min(LONGEST, TOKENS - count + 1)]
        batch = Batch([Span(ids[:-1], 0, range(blocks_for(len(ids) - 1)), logit_rows=len(ids) - 1)])
        logits = [model.forward(batch).copy() for model in models]
        logprobs = [rows - log_normalizers(rows)[:, None] for rows in logits]
        losses -= [rows[np.arange(len(rows)), ids[1:]].sum() for rows in logprobs]
        divergences += [(np.exp(logprobs[0]) * (logprobs[0] - rows)).sum() for rows in logprobs]
        if (count := count + len(ids) - 1) >= TOKENS:
            break
    print(f"| {count:,} tokens | Perplexity | Over float32 | Mean KL from float32 |\n|---|---|---|---|")
    for name, loss, divergence in zip(SETTINGS, losses / count, divergences / count, strict=True):
        print(f"| {name} | {np.exp(loss):.3f} | {np.expm1(loss - losses[0] / count):+.2%} | {divergence:.2g} |")


main(Path(sys.argv[1]))
