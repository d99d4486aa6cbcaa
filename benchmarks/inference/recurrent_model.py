"""A model of Qwen3.5-0.8B's shape with random weights: as a Hugging Face folder, and as a GGUF file for llama.cpp."""

import json
import math
import shutil
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from launcher.checkpoint.folder import find_folder
from launcher.checkpoint.weights import Weights
from launcher.files import atomic
from launcher.models.spec import EMBEDDING, ModelSpec
from launcher.tokenizer import build_tokenizer
from launcher.tokenizer.tools.gguf_vocabulary import add_vocabulary
from launcher.vocab.special import stop_ids

ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
SHAPE = {
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "rope_parameters": ROPE | {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
    "eos_token_id": 151645,
}
GGUF_NAMES = {
    "model.embed_tokens.weight": "token_embd.weight",
    "model.norm.weight": "output_norm.weight",
    "input_layernorm.weight": "attn_norm.weight",
    "post_attention_layernorm.weight": "post_attention_norm.weight",
    **{f"mlp.{name}_proj.weight": f"ffn_{name}.weight" for name in ("gate", "up", "down")},
    **{f"self_attn.{name}_proj.weight": f"attn_{name}.weight" for name in "qkv"},
    **{f"self_attn.{name}_norm.weight": f"attn_{name}_norm.weight" for name in "qk"},
    "self_attn.o_proj.weight": "attn_output.weight",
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


def write_folder(folder: Path, tokenizer: str, **changes) -> Path:
    """`tokenizer` is Qwen3's folder or hub id, and `changes` are laid over SHAPE. A folder that exists is kept."""
    if folder.exists():
        return folder
    config: dict = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"]}
    config |= {"tie_word_embeddings": True, "text_config": SHAPE | changes}
    with atomic(folder) as draft:
        draft.mkdir(exist_ok=True)
        (draft / "config.json").write_text(json.dumps(config, indent=2))
        random, tensors = np.random.default_rng(0), {}
        for name, shape in ModelSpec.read(draft).tensor_shapes().items():
            values = random.standard_normal(shape, np.float32)
            values *= 0.1 if len(shape) == 1 else shape[-1] ** -0.5
            values += {"linear_attn.norm.weight": 1, "linear_attn.dt_bias": -3}.get(_inside_layer(name), 0)
            tensors[name.replace("model.", "model.language_model.", 1)] = values.astype(ml_dtypes.bfloat16)
        save_file(tensors, draft / "model.safetensors", metadata={"format": "pt"})
        for file in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
            shutil.copyfile(find_folder(tokenizer, "--tokenizer") / file, draft / file)
        _pad_vocabulary(draft / "tokenizer.json", config["text_config"]["vocab_size"])
    return folder


def write_gguf(folder: Path, file: Path) -> Path:
    """The same weights in bf16, for `llama-quantize` and llama.cpp. A file that exists is kept."""
    if file.exists():
        return file
    spec, weights, tokenizer = ModelSpec.read(folder), Weights(folder), build_tokenizer(folder)
    weights.check(spec)
    with atomic(file) as draft:
        writer = gguf.GGUFWriter(draft, "qwen35")
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
        _add_shape(writer, json.loads((folder / "config.json").read_text())["text_config"])
        add_vocabulary(writer, tokenizer, stop_ids(folder, tokenizer), spec.vocab_size)
        for name in spec.tensor_shapes():
            theirs, values = GGUF_NAMES[_inside_layer(name)], weights[name]
            prefix = f"blk.{name.split('.')[2]}." if ".layers." in name else ""
            if values.ndim == 2:
                writer.add_tensor(prefix + theirs, values.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
            else:
                writer.add_tensor(prefix + theirs, _as_llama_cpp_keeps(theirs, values.astype(np.float32)))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    return file


def parameters(folder: Path) -> tuple[int, int]:
    """The weights that a token goes through: those of the layers, and those of the output matrix."""
    sizes = {name: math.prod(shape) for name, shape in ModelSpec.read(folder).tensor_shapes().items()}
    return sum(size for name, size in sizes.items() if ".layers." in name), sizes[EMBEDDING]


def _pad_vocabulary(file: Path, size: int) -> None:
    """Qwen3.5 has more tokens than Qwen3, and every engine should sample from them all."""
    tokenizer = json.loads(file.read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocabulary |= {f"token{number}": number for number in range(len(vocabulary), size)}
    file.write_text(json.dumps(tokenizer))


def _inside_layer(name: str) -> str:
    return name.split(".", 3)[3] if ".layers." in name else name


def _as_llama_cpp_keeps(name: str, values: np.ndarray) -> np.ndarray:
    if name == "ssm_a":
        return -np.exp(values)
    if name == "ssm_conv1d.weight":
        return values[:, 0]
    return values + 1 if name.endswith("norm.weight") and name != "ssm_norm.weight" else values


def _add_shape(writer: gguf.GGUFWriter, shape: dict) -> None:
    writer.add_context_length(shape["max_position_embeddings"])
    writer.add_block_count(shape["num_hidden_layers"])
    writer.add_embedding_length(shape["hidden_size"])
    writer.add_feed_forward_length(shape["intermediate_size"])
    writer.add_head_count(shape["num_attention_heads"])
    writer.add_head_count_kv(shape["num_key_value_heads"])
    writer.add_key_length(shape["head_dim"])
    writer.add_value_length(shape["head_dim"])
    writer.add_layer_norm_rms_eps(shape["rms_norm_eps"])
    writer.add_rope_dimension_count(int(shape["head_dim"] * ROPE["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*shape["rope_parameters"]["mrope_section"], 0])
    writer.add_rope_freq_base(ROPE["rope_theta"])
    writer.add_full_attention_interval(shape["full_attention_interval"])
    writer.add_ssm_conv_kernel(shape["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(shape["linear_key_head_dim"])
    writer.add_ssm_group_count(shape["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(shape["linear_num_value_heads"])
    writer.add_ssm_inner_size(shape["linear_num_value_heads"] * shape["linear_value_head_dim"])
