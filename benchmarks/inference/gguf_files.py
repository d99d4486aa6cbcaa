"""bfloat16 GGUF files of the two shapes that `mindlaunch export gguf` does not cover, for llama.cpp to be timed on."""

import math

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from benchmarks.inference.models import BFLOAT16, QWEN35
from launcher import build_tokenizer
from launcher.checkpoint.weights import Weights
from launcher.export.gguf import add_shape
from launcher.models.spec import ModelSpec
from launcher.tokenizer.tools.gguf_vocabulary import add_vocabulary
from launcher.vocab.special import stop_ids

ARCHITECTURES = {"Qwen3-MoE": gguf.MODEL_ARCH.QWEN3MOE, "Qwen3.5": gguf.MODEL_ARCH.QWEN35}
QWEN35_NAMES = {
    "post_attention_layernorm.weight": "post_attention_norm.weight",
    "linear_attn.in_proj_qkv.weight": "attn_qkv.weight",
    "linear_attn.in_proj_z.weight": "attn_gate.weight",
    "linear_attn.in_proj_b.weight": "ssm_beta.weight",
    "linear_attn.in_proj_a.weight": "ssm_alpha.weight",
    "linear_attn.conv1d.weight": "ssm_conv1d.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm.weight": "ssm_norm.weight",
    "linear_attn.out_proj.weight": "ssm_out.weight",
}


def write_gguf(name, folder, file):
    spec, weights, tokenizer = ModelSpec.read(folder), Weights(folder), build_tokenizer(folder)
    weights.check(spec)
    writer = gguf.GGUFWriter(file, gguf.MODEL_ARCH_NAMES[ARCHITECTURES[name]])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    add_shape(writer, spec)
    (_add_recurrent_layers if name == "Qwen3.5" else _add_experts)(writer, spec)
    add_vocabulary(writer, tokenizer, stop_ids(folder, tokenizer), spec.vocab_size)

    sources, dtypes = _sources(name, spec), {}
    for theirs, ours in sources.items():
        shape = [len(ours)] * ("_exps" in theirs) + [size for size in weights.shapes[ours[0]] if size > 1]
        is_float32 = len(shape) == 1 or "gate_inp" in theirs or "conv1d" in theirs  # as llama.cpp's converter has it
        dtypes[theirs], kind = (np.float32, Kind.F32) if is_float32 else (BFLOAT16, Kind.BF16)
        byte_shape = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(theirs, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for theirs, ours in sources.items():
        values = np.stack([weights[each] for each in ours], dtype=dtypes[theirs])
        if theirs.endswith("ssm_a"):
            values = -np.exp(values)
        elif theirs.endswith("norm.weight") and "ssm_norm" not in theirs:
            values = spec.norm_gain(values)
        writer.write_tensor_data(values.view(np.uint8))
    writer.close()


def _sources(name, spec):
    """Our tensors for each of llama.cpp's, which stacks a layer's experts."""
    architecture = gguf.MODEL_ARCH.QWEN3 if name == "Qwen3.5" else ARCHITECTURES[name]
    names, sources = gguf.get_tensor_name_map(architecture, spec.layers), {}
    for ours in spec.tensor_shapes():
        parts = ours.split(".")
        if name == "Qwen3.5" and (own := QWEN35_NAMES.get(".".join(parts[3:]))):
            theirs = f"blk.{parts[2]}.{own}"
        else:
            theirs = names.get_name(".".join(parts[:5] + parts[6:]) if "experts" in parts else ours, (".weight",))
        sources.setdefault(theirs, []).append(ours)
    return sources


def _add_experts(writer, spec):
    mlp = spec.layer_specs[0].mlp
    writer.add_expert_count(mlp.experts)
    writer.add_expert_used_count(mlp.top_k)
    writer.add_expert_feed_forward_length(mlp.expert.intermediate_size)


def _add_recurrent_layers(writer, spec):
    layer = spec.layer_specs[0].attention
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_full_attention_interval(QWEN35["full_attention_interval"])
    writer.add_ssm_conv_kernel(layer.conv_width)
    writer.add_ssm_state_size(layer.key_dim)
    writer.add_ssm_group_count(layer.key_heads)
    writer.add_ssm_time_step_rank(layer.value_heads)
    writer.add_ssm_inner_size(layer.value_heads * layer.value_dim)
