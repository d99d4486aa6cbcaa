"""The tiny models and the data of these tests, which record_references.py also gives to transformers and PEFT."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from launcher import load_config
from launcher.models.spec import ModelSpec
from tests.models import random_tensor, write_tokenizer

REFERENCES = Path(__file__).with_name("references.json")
DENSE = {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "eos_token_id": 2,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 64}
EXPERTS = DENSE | {"moe_intermediate_size": 16, "num_experts_per_tok": 2, "norm_topk_prob": True}
DEEPSEEK = {key: value for key, value in EXPERTS.items() if key != "head_dim"} | {
    **{"n_routed_experts": 8, "n_shared_experts": 1, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1},
    **{"q_lora_rank": 24, "kv_lora_rank": 20, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16},
    **{"num_key_value_heads": 4, "routed_scaling_factor": 2.5, "rms_norm_eps": 1e-6, "num_nextn_predict_layers": 1},
    "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
MODELS = {
    "qwen3": DENSE | {"model_type": "qwen3", "unsloth_fixed": True},
    "qwen3_yarn": DENSE | {"model_type": "qwen3", "rope_scaling": YARN},
    "llama3": DENSE
    | {"model_type": "llama", "tie_word_embeddings": True, "pretraining_tp": 1}
    | {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}},
    "mistral": DENSE | {"model_type": "mistral", "sliding_window": None},
    "qwen2": DENSE | {"model_type": "qwen2"},
    "qwen3_moe": EXPERTS | {"model_type": "qwen3_moe", "num_experts": 4},
    "qwen3_moe_yarn": EXPERTS | {"model_type": "qwen3_moe", "num_experts": 4, "rope_scaling": YARN},
    "deepseek_v3": DEEPSEEK | {"model_type": "deepseek_v3"},
}
ROWS = [("Hello", "world"), ("the user asks", "the assistant answers"), ("as the", "system says"), ("and", "Hello")]
HELD_OUT = [("the system", "answers the user"), ("world", "and"), ("says Hello", "as the world asks")]
LORA = {"rank": 4, "alpha": 6.5}
RATE, STEPS = 0.002, 3
SEQ_LENGTH = "train_dataset.data_loader.handler.0.seq_length"


def write_case(folder, name, **changes):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(MODELS[name] | changes))
    shapes = ModelSpec.read(folder, None).tensor_shapes()
    kinds = {name: "float32" if name.endswith("correction_bias") else "bfloat16" for name in shapes}
    tensors = {name: random_tensor(name, shape, kinds[name]) for name, shape in shapes.items()}
    # With a negative bias a router may choose between experts that are all masked to 0, and ties break differently.
    tensors |= {name: np.abs(tensor) for name, tensor in tensors.items() if name.endswith("correction_bias")}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return write_tokenizer(folder)


def write_rows(path, rows):
    path.write_text(
        "".join(json.dumps({"instruction": question, "output": answer}) + "\n" for question, answer in rows)
    )
    return path


def job(model, output, **changes):
    """Every step learns from all four samples, packed into two rows, in float32 at a constant rate."""
    handlers = [{"type": "AlpacaInstructDataHandler", "seq_length": 64}, {"type": "PackingHandler"}]
    data = write_rows(model.with_name("train.jsonl"), ROWS)
    keys = {
        "run_mode": "finetune",
        "pretrained_model_dir": model,
        "output_dir": output,
        "context.device_target": "Ascend",
        "model.model_config.compute_dtype": "float32",
        "train_dataset.data_loader": {"data_files": data, "shuffle": False, "handler": handlers},
        "train_dataset.data_loader.compressed_eod_mask_length": 3,
        "runner_config": {"epochs": STEPS, "batch_size": 2},
        "lr_schedule": {"type": "ConstantWarmUpLR", "learning_rate": RATE},
    }
    return load_config(None, keys | changes)


def samples(model, rows):
    """Each row's ids and next-token labels, from the tokenizer alone."""
    from tokenizers import Tokenizer

    tokenizer, made = Tokenizer.from_file(str(model / "tokenizer.json")), []
    for question, answer in rows:
        prompt = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids
        reply = tokenizer.encode(f"{answer}<|im_end|>").ids
        made.append((prompt + reply, [-100] * (len(prompt) - 1) + reply + [-100]))
    return made


def fused_lora(name, shape):
    """Values for one of MindFormers' LoRA parameters."""
    return random_tensor(name, shape, "float32") * np.float32(0.5)
