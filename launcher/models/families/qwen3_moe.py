"""Qwen3-MoE: Qwen3's attention, with a mixture of experts."""

from typing import Self

from pydantic import AliasChoices, Field, PositiveInt, model_validator

from launcher.models.experts import ExpertCount, MoESpec, check_top_k
from launcher.models.family import Family
from launcher.models.keys import Keys
from launcher.models.layers import AttentionSpec, LayerSpec, SwiGLUSpec


class Qwen3MoeKeys(Keys):
    num_experts: ExpertCount = Field(validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] | None = None
    norm_topk_prob: bool = False

    @model_validator(mode="after")
    def _enough_experts(self) -> Self:
        check_top_k(self.num_experts_per_tok, self.num_experts)
        return self


def layer(keys: Qwen3MoeKeys, index: int) -> LayerSpec:
    bias, window = keys.attention_bias, keys.window(index) if keys.use_sliding_window else None
    attention = AttentionSpec(
        keys.heads, keys.kv_heads, keys.head_dim, qkv_bias=bias, output_bias=bias, qk_norm=True, window=window
    )
    if index in (keys.mlp_only_layers or ()) or (index + 1) % keys.decoder_sparse_step:
        return LayerSpec(attention, SwiGLUSpec(keys.intermediate_size))
    expert = SwiGLUSpec(keys.moe_intermediate_size)
    mlp = MoESpec(keys.num_experts, keys.num_experts_per_tok, expert, normalize=keys.norm_topk_prob)
    return LayerSpec(attention, mlp)


FAMILY = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    layer,
    keys=Qwen3MoeKeys,
    defaults={"max_position_embeddings": 32768, "sliding_window": 4096, "num_key_value_heads": 4},
    trains=False,
    mindformers="qwen3_moe",
)
