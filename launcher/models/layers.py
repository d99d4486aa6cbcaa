"""The parts from which a family describes each of its layers. They hold sizes and options, and no weights."""

from dataclasses import dataclass
from typing import Any, Protocol

Shapes = dict[str, tuple[int, ...]]


def prefixed(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def linear(name: str, inputs: int, outputs: int, bias: bool = False) -> Shapes:
    return prefixed(name, {"weight": (outputs, inputs)} | ({"bias": (outputs,)} if bias else {}))


def norms(size: int, *names: str) -> Shapes:
    return {f"{name}.weight": (size,) for name in names}


class Part(Protocol):
    def shapes(self, hidden_size: int) -> Shapes:
        """The part's tensors, by their names inside it."""


@dataclass(frozen=True)
class AttentionSpec:
    """Grouped-query attention with rotary position embeddings."""

    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    window: int | None = None
    """How many of the latest positions a token attends to, itself included. None is all of them."""

    def shapes(self, hidden_size: int) -> Shapes:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return (
            linear("q_proj", hidden_size, queries, self.qkv_bias)
            | linear("k_proj", hidden_size, keys, self.qkv_bias)
            | linear("v_proj", hidden_size, keys, self.qkv_bias)
            | linear("o_proj", queries, hidden_size, self.output_bias)
            | (norms(self.head_dim, "q_norm", "k_norm") if self.qk_norm else {})
        )


@dataclass(frozen=True)
class SwiGLUSpec:
    """Llama's MLP. Any MLP that has `shapes` and `forward` runs and trains on a CPU."""

    intermediate_size: int
    bias: bool = False

    def shapes(self, hidden_size: int) -> Shapes:
        return (
            linear("gate_proj", hidden_size, self.intermediate_size, self.bias)
            | linear("up_proj", hidden_size, self.intermediate_size, self.bias)
            | linear("down_proj", self.intermediate_size, hidden_size, self.bias)
        )

    @staticmethod
    def forward(mlp: Any, x: Any) -> Any:
        """`mlp` is a Cell with a Linear for each matrix in `shapes`, and `x` is a MindSpore Tensor."""
        gate = mlp.gate_proj(x)
        return mlp.down_proj(gate * gate.sigmoid() * mlp.up_proj(x))


@dataclass(frozen=True)
class MoESpec:
    """A mixture of experts: a router picks `top_k` of them for each token."""

    experts: int
    top_k: int
    expert: SwiGLUSpec
    shared_expert: SwiGLUSpec | None = None
    router_bias: bool = False

    def shapes(self, hidden_size: int) -> Shapes:
        shapes = linear("gate", hidden_size, self.experts)
        if self.router_bias:
            shapes["gate.e_score_correction_bias"] = (self.experts,)
        for number in range(self.experts):
            shapes |= prefixed(f"experts.{number}", self.expert.shapes(hidden_size))
        if self.shared_expert:
            shapes |= prefixed("shared_experts", self.shared_expert.shapes(hidden_size))
        return shapes


@dataclass(frozen=True)
class LayerSpec:
    attention: Part
    mlp: Part
    post_norms: bool = False
    """Whether the outputs of attention and of the MLP are normalized too, before each joins the residual stream."""

    def shapes(self, hidden_size: int) -> Shapes:
        return (
            norms(hidden_size, "input_layernorm", "post_attention_layernorm")
            | (norms(hidden_size, "post_self_attn_layernorm", "post_mlp_layernorm") if self.post_norms else {})
            | prefixed("self_attn", self.attention.shapes(hidden_size))
            | prefixed("mlp", self.mlp.shapes(hidden_size))
        )
