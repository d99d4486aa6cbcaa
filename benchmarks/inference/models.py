"""Models of published shapes, with random weights and Qwen3's tokenizer."""

import json
import math
import shutil
from functools import cache

import numpy as np

from launcher.checkpoint.folder import find_folder
from launcher.checkpoint.tensor_file import write_tensors
from launcher.checkpoint.weights import dtype_named
from launcher.files import atomic
from launcher.models.spec import EMBEDDING, ModelSpec

BFLOAT16 = dtype_named("bfloat16")
POOL = 2**23 - 15
"""Every matrix is a run from this many random values. It is a prime, so that no two rows of a matrix are the same."""
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
COMMON = {"torch_dtype": "bfloat16", "vocab_size": 151936, "eos_token_id": 151645, "tie_word_embeddings": True}
QWEN3 = {"head_dim": 128, "max_position_embeddings": 40960, "rope_theta": 1e6, "rms_norm_eps": 1e-6}
EXPERTS = {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [1 + pair / 2 for pair in range(48)]}
PHI4 = {"partial_rotary_factor": 0.75, "rope_scaling": LONGROPE, "max_position_embeddings": 131072}
GEMMA3 = {"vocab_size": 262144, "head_dim": 256, "sliding_window": 512, "max_position_embeddings": 32768}
QWEN35 = {
    "vocab_size": 248320,
    "head_dim": 256,
    "max_position_embeddings": 262144,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}


def _settings(model_type, sizes, others):
    return COMMON | {"model_type": model_type} | dict(zip(SIZES, sizes, strict=True)) | others


SHAPES = {
    "Q06": _settings("qwen3", (1024, 3072, 28, 16, 8), QWEN3),
    "Q4B": _settings("qwen3", (2560, 9728, 36, 32, 8), QWEN3),
    "Qwen3-MoE": _settings("qwen3_moe", (2048, 6144, 8, 32, 4), QWEN3 | EXPERTS | {"tie_word_embeddings": False}),
    "Qwen3.5": _settings("qwen3_5_text", (1024, 3584, 24, 8, 2), QWEN35),
    "GLM4": _settings("glm4", (4096, 13696, 2, 32, 2), {}),
    "Gemma 3": _settings("gemma3_text", (1152, 6912, 26, 4, 1), GEMMA3),
    "Phi-4": _settings("phi3", (3072, 8192, 5, 24, 8), PHI4),
    "SmolLM3": _settings("smollm3", (2048, 11008, 8, 16, 4), {}),
}
"""Qwen3-0.6B, Qwen3-4B, Qwen3.5-0.8B and Gemma 3 1B are whole. Qwen3-30B-A3B, GLM-4-9B-0414, Phi-4-mini and SmolLM3
have fewer layers."""


def random_model(name, tokenizer, work):
    """`tokenizer` is Qwen3's folder or hub id. A folder that exists is kept."""
    if not (work / name).exists():
        with atomic(work / name) as draft:
            draft.mkdir(exist_ok=True)
            (draft / "config.json").write_text(json.dumps(SHAPES[name], indent=2))
            _write_weights(ModelSpec.read(draft), draft / "model.safetensors")
            for file in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
                shutil.copyfile(find_folder(tokenizer, "--tokenizer") / file, draft / file)
            if SHAPES[name]["vocab_size"] > COMMON["vocab_size"]:
                _pad_vocabulary(draft / "tokenizer.json", SHAPES[name]["vocab_size"])
    return work / name


def parameters(folder):
    """The weights that a new token goes through in the layers, those of the output matrix, and those of a prompt token.

    A prompt's tokens stop at the last layer's keys and values.
    """
    spec, count, skipped = ModelSpec.read(folder), 0, 0
    for layer in spec.layer_specs:
        skipped = 0
        for name, shape in layer.shapes(spec.hidden_size).items():
            size = math.prod(shape) * (layer.mlp.top_k / layer.mlp.experts if ".experts." in name else 1)
            count, skipped = count + size, skipped + size * ("mlp." in name or "o_proj" in name)
    return round(count), spec.vocab_size * spec.hidden_size, round(count - skipped)


def _write_weights(spec, file):
    """An untied embedding is larger than what the layers add to it, so different tokens go to different experts."""
    shapes, random = spec.tensor_shapes(), np.random.default_rng(0)
    normal = random.standard_normal(POOL, np.float32)
    pool = cache(lambda scale: np.tile((normal * scale).astype(BFLOAT16), 2))

    def make(name):
        shape, start = shapes[name], random.integers(POOL)
        if len(shape) == 1:
            return np.full(shape, -3 if name.endswith("dt_bias") else 1)
        scale = 2.0 if name == EMBEDDING and not spec.tied else shape[-1] ** -0.5
        return np.resize(pool(scale)[start : start + min(POOL, math.prod(shape))], shape)

    write_tensors(file, shapes, dict.fromkeys(shapes, BFLOAT16), make)


def _pad_vocabulary(file, size):
    """So that every engine samples from all of the model's logits."""
    tokenizer = json.loads(file.read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocabulary |= {f"token{number}": number for number in range(len(vocabulary), size)}
    file.write_text(json.dumps(tokenizer))
