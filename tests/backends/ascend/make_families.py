"""Write families.json: the config.json and the tensor shapes that transformers 5 saves for a tiny model of each family.

Run it with torch installed: python tests/backends/ascend/make_families.py
"""

import json
import tempfile
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM

DENSE = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "eos_token_id": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
}
YARN = {"rope_type": "yarn", "rope_theta": 500000.0, "factor": 4.0, "original_max_position_embeddings": 128}
SCALES = {"mscale": 1.0, "mscale_all_dim": 1.0}
EXPERTS = DENSE | {"moe_intermediate_size": 32, "num_experts_per_tok": 2, "norm_topk_prob": True}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
LATENT = {"q_lora_rank": 48, "kv_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
FAMILIES = {
    "llama": DENSE | {"tie_word_embeddings": True},
    "mistral": DENSE | {"head_dim": 32, "sliding_window": 256},
    "qwen2": DENSE,
    "qwen3": DENSE | {"head_dim": 32, "rope_parameters": YARN},
    "qwen3_moe": EXPERTS | {"head_dim": 32, "num_experts": 4},
    "glm4": DENSE | {"head_dim": 32},
    "glm4_moe": ROUTED | {"head_dim": 32, "attention_bias": True},
    "deepseek_v3": ROUTED | LATENT | {"num_key_value_heads": 4, "rope_parameters": YARN | SCALES},
}


def saved(family):
    settings = json.loads(json.dumps(FAMILIES[family]))  # transformers changes the dictionaries that it is given
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings), dtype=torch.bfloat16)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        with safe_open(Path(folder, "model.safetensors"), "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in sorted(file.keys())}
        config = json.loads(Path(folder, "config.json").read_text())
    rotary = model.model.rotary_emb
    return {"config": config, "shapes": shapes, "turns": rotary.inv_freq.tolist(), "gain": rotary.attention_scaling}


if __name__ == "__main__":
    lines = [f"{json.dumps(family)}: {json.dumps(saved(family))}" for family in FAMILIES]
    Path(__file__).with_name("families.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
