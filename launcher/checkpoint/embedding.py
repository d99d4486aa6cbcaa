"""The tensors that have a row for each token: finding them, and giving them more rows."""

import re
import shutil
from pathlib import Path

import numpy as np

from launcher.checkpoint.tensor_file import write_tensors
from launcher.checkpoint.weights import INDEX, Weights
from launcher.errors import InputError
from launcher.files import read_json, write_json

VOCABULARY_TENSOR = re.compile(
    r"(.*\.)?(embed_tokens|word_embeddings|tok_embeddings|wte|lm_head|output_layer|shared_head\.head)\.(weight|bias)"
)


def vocabulary_tensors(weights: Weights) -> list[str]:
    """The names of the embedding and, where it is not tied, of the output matrix."""
    if names := [name for name in weights if VOCABULARY_TENSOR.fullmatch(name)]:
        return names
    raise InputError("no tensor is named as an embedding is", weights.path, "use the weights of a language model")


def grow_embedding(weights: Weights, rows: int, trained_rows: int, folder: Path) -> None:
    """Write the checkpoint with `rows` rows. Each new one is the mean of the trained ones, so its logit is their mean
    logit: the old logits do not change, and a new token is never the likeliest until it has been trained."""
    growing = set(vocabulary_tensors(weights))
    added_bytes = 0
    for file in weights.files:
        shard = Weights(file)
        if growing.isdisjoint(shard):
            shutil.copyfile(file, folder / file.name)
            continue
        tensors = dict(shard)
        for name in growing.intersection(shard):
            old = tensors[name]
            mean = old[:trained_rows].mean(axis=0, dtype=np.float64, keepdims=True).astype(old.dtype)
            tensors[name] = np.concatenate([old, mean.repeat(rows - len(old), axis=0)])
            added_bytes += tensors[name].nbytes - old.nbytes
        shapes, kinds = {name: tensors[name].shape for name in shard}, {name: shard.dtype(name) for name in shard}
        write_tensors(folder / file.name, shapes, kinds, tensors.__getitem__)
    if weights.files[0].name != "model.safetensors" and (weights.path / INDEX).exists():
        index = read_json(weights.path / INDEX)
        if isinstance(size := (index.get("metadata") or {}).get("total_size"), int):
            index["metadata"] = {"total_size": size + added_bytes}
        write_json(folder / INDEX, index)
