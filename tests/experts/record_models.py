"""Have transformers save tiny random models with experts, and record what it computes from those folders in float32.

Run `python -m tests.experts.record_models` in an environment with torch, accelerate and transformers 5.
"""

import json
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).with_name("models")
FILE = FOLDER / "logprobs.json"
TOKENS = np.random.default_rng(0).integers(0, 67, 60).tolist()

SIZES = {"vocab_size": 67, "hidden_size": 38, "intermediate_size": 29, "moe_intermediate_size": 13, "head_dim": 12}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 3, "num_key_value_heads": 1, "max_position_embeddings": 256}
QWEN3 = SIZES | {"model_type": "qwen3_moe", "num_experts": 7, "num_experts_per_tok": 3}
GLM4 = SIZES | {"model_type": "glm4_moe", "n_routed_experts": 9, "num_experts_per_tok": 3, "attention_bias": True}
BLOCK = [6, 4]
MODELS = {
    "qwen3_moe": QWEN3 | {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 21},
    "qwen3_moe_fused": QWEN3 | {"mlp_only_layers": [1]},
    # transformers takes only whole blocks.
    "qwen3_moe_fp8": QWEN3 | {"hidden_size": 36, "moe_intermediate_size": 12, "num_hidden_layers": 1},
    "glm4_moe": GLM4 | {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5, "n_shared_experts": 2},
    "glm4_moe_fused": GLM4 | {"norm_topk_prob": False, "use_qk_norm": True},
}


def quantize(folder):
    """Rewrite the projections as FP8 with a scale for each block, in the layout of Qwen's FP8 checkpoints."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = {name: values.clone() for name, values in load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        rows, columns = tensors[name].shape
        blocks = tensors[name].float().reshape(rows // BLOCK[0], BLOCK[0], columns // BLOCK[1], BLOCK[1])
        scales = blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
        tensors[name] = (blocks / scales).reshape(rows, columns).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    method = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": BLOCK}
    settings = json.loads((folder / "config.json").read_text()) | {"quantization_config": method}
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")


def main():
    import torch
    import transformers
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    recorded = {"versions": f"transformers {transformers.__version__}, torch {torch.__version__}"}
    for name, settings in MODELS.items():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), dtype=torch.bfloat16)
        for key, values in model.state_dict().items():
            values.normal_(*((1, 0.1) if "norm" in key else (0, values.shape[-1] ** -0.5)))
        model.save_pretrained(FOLDER / name, save_original_format=not name.endswith("fused"))
        (FOLDER / name / "generation_config.json").unlink()
        if name.endswith("fp8"):
            quantize(FOLDER / name)
        model = AutoModelForCausalLM.from_pretrained(FOLDER / name, dtype=torch.float32, experts_implementation="eager")
        rows = model(torch.tensor([TOKENS])).logits[0].log_softmax(-1)
        recorded[name] = [round(float(row[token]), 5) for row, token in zip(rows, TOKENS[1:], strict=False)]
    FILE.write_text("{\n" + ",\n".join(f'"{key}": {json.dumps(value)}' for key, value in recorded.items()) + "\n}\n")


if __name__ == "__main__":
    main()
