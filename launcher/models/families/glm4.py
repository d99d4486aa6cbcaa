"""GLM4: norms after attention and after the MLP, one matrix for gate and up, and rope on half of each head."""

from dataclasses import dataclass

from launcher.models.family import Family
from launcher.models.keys import Keys
from launcher.models.layers import AttentionSpec, LayerSpec, Shapes, linear


@dataclass(frozen=True)
class FusedSwiGLUSpec:
    intermediate_size: int

    def shapes(self, hidden_size: int) -> Shapes:
        inner = self.intermediate_size
        return linear("gate_up_proj", hidden_size, 2 * inner) | linear("down_proj", inner, hidden_size)


def layer(keys: Keys, index: int) -> LayerSpec:
    attention = AttentionSpec(keys.heads, keys.kv_heads, keys.head_dim, qkv_bias=keys.attention_bias)
    return LayerSpec(attention, FusedSwiGLUSpec(keys.intermediate_size), post_norms=True)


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
