"""DeepSeek-V3 and R1: multi-head latent attention, with a mixture of experts."""

from dataclasses import dataclass
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from launcher.models.experts import DeepSeekMoEKeys
from launcher.models.family import Family
from launcher.models.layers import LayerSpec, Shapes, linear, norms


class DeepSeekV3Keys(DeepSeekMoEKeys):
    q_lora_rank: NonNegativeInt | None
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt
    v_head_dim: PositiveInt
    rope_interleave: bool = True
    attention_bias: Literal[False] = False

    @property
    def rotary_dim(self) -> int:
        return self.qk_rope_head_dim


@dataclass(frozen=True)
class LatentAttentionSpec:
    heads: int
    q_rank: int | None
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int

    def shapes(self, hidden_size: int) -> Shapes:
        queries = self.heads * (self.nope_dim + self.rope_dim)
        shapes = (
            linear("kv_a_proj_with_mqa", hidden_size, self.kv_rank + self.rope_dim)
            | norms(self.kv_rank, "kv_a_layernorm")
            | linear("kv_b_proj", self.kv_rank, self.heads * (self.nope_dim + self.value_dim))
            | linear("o_proj", self.heads * self.value_dim, hidden_size)
        )
        if not self.q_rank:
            return shapes | linear("q_proj", hidden_size, queries)
        low_rank = linear("q_a_proj", hidden_size, self.q_rank) | linear("q_b_proj", self.q_rank, queries)
        return shapes | low_rank | norms(self.q_rank, "q_a_layernorm")


def layer(keys: DeepSeekV3Keys, index: int) -> LayerSpec:
    attention = LatentAttentionSpec(
        keys.heads, keys.q_lora_rank, keys.kv_lora_rank, keys.qk_nope_head_dim, keys.qk_rope_head_dim, keys.v_head_dim
    )
    return LayerSpec(attention, keys.mlp(index))


FAMILY = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    layer,
    keys=DeepSeekV3Keys,
    defaults={"max_position_embeddings": 4096, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5},
    cpu=False,
    mindformers="deepseek_v3",
)
