"""Have transformers save tiny Qwen3.5 models with odd sizes, and record what it computes with them in float32.

Run `python -m tests.recurrent.record_models` in an environment with torch, peft and transformers 5.
"""

import json
from pathlib import Path

from tests.references.record_decoder import TOKENS

FOLDER = Path(__file__).with_name("models")
FILE = FOLDER / "logprobs.json"
ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
TEXT = {
    "vocab_size": 301,
    "hidden_size": 22,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 5,
    "max_position_embeddings": 512,
    "eos_token_id": 2,
    "rope_parameters": ROPE | {"mrope_section": [1, 1, 1], "mrope_interleaved": True},
}
VISION = {"depth": 1, "hidden_size": 4, "intermediate_size": 4, "num_heads": 1, "out_hidden_size": 22}
VISION |= {"patch_size": 2, "num_position_embeddings": 4}
EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 9,
    "shared_expert_intermediate_size": 11,
}
WIDE_HEADS = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 40}
WIDE_HEADS |= {"linear_value_head_dim": 67, "linear_conv_kernel_dim": 3}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
OPTIONS = {"attention_bias": True, "rope_parameters": TEXT["rope_parameters"] | YARN}
MODELS = {
    "dense": ("Qwen3_5ForConditionalGeneration", {"intermediate_size": 27, "full_attention_interval": 3}),
    "moe": ("Qwen3_5MoeForConditionalGeneration", EXPERTS | {"full_attention_interval": 3}),
    # Its heads are wider than a vector, and its last layer is recurrent.
    "text": ("Qwen3_5ForCausalLM", WIDE_HEADS | OPTIONS | {"intermediate_size": 27, "full_attention_interval": 2}),
}


def main():
    import peft
    import torch
    import transformers

    torch.set_grad_enabled(False)
    lines = [f'"versions": "transformers {transformers.__version__}, torch {torch.__version__}"']

    def record(name, model):
        rows = model(torch.tensor([TOKENS])).logits[0].log_softmax(-1)
        logprobs = [round(float(row[token]), 5) for row, token in zip(rows, TOKENS[1:], strict=False)]
        lines.append(f'"{name}": {json.dumps(logprobs)}')

    for name, (architecture, changes) in MODELS.items():
        kind, text = getattr(transformers, architecture), TEXT | changes
        settings = text if name == "text" else {"text_config": text, "vision_config": VISION}
        model = kind(kind.config_class(**settings, tie_word_embeddings=name == "dense"))
        torch.manual_seed(0)
        for key, weight in model.named_parameters():
            weight.normal_(std=0.3 if weight.ndim == 1 else weight.shape[-1] ** -0.5)
            # Slow decays, so that the state remembers tokens from several chunks ago.
            weight += 1 if key.endswith("linear_attn.norm.weight") else -3 if key.endswith("dt_bias") else 0
        # The published mixtures stack their experts, as transformers does in memory.
        model.to(torch.bfloat16).save_pretrained(FOLDER / name, save_original_format=False)
        model = kind.from_pretrained(FOLDER / name, dtype=torch.float32, experts_implementation="eager")
        record(name, model)
        if name == "dense":
            model = peft.get_peft_model(
                model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
            )
            model.peft_config["default"].base_model_name_or_path = name
            model.save_pretrained(FOLDER / "adapter", save_embedding_layers=False)
            (FOLDER / "adapter/README.md").unlink()
            record("adapter", model)
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
