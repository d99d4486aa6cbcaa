"""Mistral: Llama with a sliding window."""

from launcher.models.family import Family
from launcher.models.keys import Keys
from launcher.models.layers import AttentionSpec, LayerSpec, SwiGLUSpec


def layer(keys: Keys, index: int) -> LayerSpec:
    bias, window = keys.attention_bias, keys.window(index)
    attention = AttentionSpec(keys.heads, keys.kv_heads, keys.head_dim, qkv_bias=bias, output_bias=bias, window=window)
    return LayerSpec(attention, SwiGLUSpec(keys.intermediate_size, keys.mlp_bias))


FAMILY = Family(
    "mistral",
    "MistralForCausalLM",
    layer,
    defaults={"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8},
    mindformers="qwen2",
    gguf="llama",
)
