"""GLM4: norms after attention and after the MLP, one matrix for gate and up, and rope on half of each head."""

from launcher.models.family import Family
from launcher.models.keys import Keys
from launcher.models.layers import AttentionSpec, LayerSpec, NormNames, SwiGLUSpec

NORMS = NormNames(after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm")


def layer(keys: Keys, index: int) -> LayerSpec:
    bias = keys.attention_bias
    attention = AttentionSpec(keys.heads, keys.kv_heads, keys.head_dim, qkv_bias=bias, interleaved_rope=True)
    return LayerSpec(attention, SwiGLUSpec(keys.intermediate_size, fused=True), NORMS)


FAMILY = Family(
    "glm4",
    "Glm4ForCausalLM",
    layer,
    defaults={
        "max_position_embeddings": 131072,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "attention_bias": True,
        "rms_norm_eps": 1.5625e-07,
        "partial_rotary_factor": 0.5,
    },
    partial_rope=True,
    cpu=False,
    mindformers="glm4",
)
