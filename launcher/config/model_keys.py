"""The keys of `model.model_config` that say what the model computes."""

from collections.abc import Mapping
from typing import Any

from launcher.config.document import lookup
from launcher.config.schema import Config
from launcher.errors import InputError, raise_together

# Each key of config.json, then MindFormers' other names for it.
SPELLINGS = """
    model_type; architectures; vocab_size padded_vocab_size actual_vocab_size; hidden_size
    num_hidden_layers num_layers; num_attention_heads num_heads; head_dim kv_channels
    num_key_value_heads n_kv_heads num_query_groups multi_query_group_num; intermediate_size ffn_hidden_size
    hidden_act; rms_norm_eps layernorm_epsilon; tie_word_embeddings; max_position_embeddings
    attention_bias; mlp_bias add_bias_linear; add_qkv_bias qkv_has_bias; qk_layernorm; normalization
    rope_theta rotary_base theta; rope_scaling; rope_parameters; rope_ratio; position_embedding_type extend_method
    partial_rotary_factor rotary_percent; scaling_factor rotary_scaling_factor; softmax_scale
    sliding_window; use_sliding_window; max_window_layers; layer_types
    num_experts num_moe_experts n_routed_experts; quantization_config; pet_config
"""
PUBLISHED_NAME = {name: names.split()[0] for names in SPELLINGS.replace("\n", ";").split(";") for name in names.split()}


def refuse_model_changes(config: Config, published: Mapping[str, Any]) -> None:
    """The CPU decoder is built from config.json alone, so it cannot run a config that describes another model."""
    settings = lookup(config.to_dict(), ("model", "model_config"))
    actual = _with_defaults(published)
    problems = []
    for name, value in settings.items() if isinstance(settings, dict) else ():
        key = PUBLISHED_NAME.get(name)
        if key is None or value in (actual.get(key), [actual.get(key)]) or [value] == actual.get(key):
            continue
        if key == "pet_config":
            fix = "describe the adapter to train under `lora`, or name a trained one in adapter_dir"
        else:
            fix = f"remove this key, or set {key} in the config.json of a copy of the model's folder"
        cause = f"is {value}, but a CPU run follows the model's config.json, which gives {actual.get(key, 'none')}"
        if value is not None or key in published:
            problems.append(InputError(cause, config.where(f"model.model_config.{name}"), fix))
    raise_together(problems)


def _with_defaults(published: Mapping[str, Any]) -> dict[str, Any]:
    """What config.json says, under the names of transformers 4, and what it leaves to the model's family."""
    family, heads = published.get("model_type"), published.get("num_attention_heads", 1)
    rope = published.get("rope_parameters") or published.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    return {
        "head_dim": published.get("hidden_size", 0) // heads,
        "num_key_value_heads": heads,
        "hidden_act": "silu",
        "normalization": "RMSNorm",
        "attention_bias": False,
        "mlp_bias": False,
        "add_qkv_bias": family == "qwen2" or published.get("attention_bias", False),
        "qk_layernorm": family == "qwen3",
        "use_sliding_window": False,
        "rope_theta": rope.get("rope_theta", 10000.0),
        "rope_ratio": 1,
        "partial_rotary_factor": 1,
        "scaling_factor": rope.get("factor", 1),
        "position_embedding_type": "rope" if rope_type == "default" else rope_type,
    } | {key: value for key, value in published.items() if value is not None}
