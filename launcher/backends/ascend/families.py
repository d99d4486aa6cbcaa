"""The tensors of the families that MindFormers runs and the CPU decoder does not.

MindFormers only logs a warning for a tensor that is missing, and runs with random numbers in its place.
"""

from collections.abc import Callable
from typing import Any

from launcher.models.spec import EMBEDDING, OUTPUT

Settings = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]


def tensor_shapes(settings: Settings) -> Shapes:
    """Every tensor that the checkpoint of this config.json must hold. A key that it lacks is a KeyError."""
    hidden = settings["hidden_size"]
    shapes: Shapes = {EMBEDDING: (settings["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not settings.get("tie_word_embeddings"):
        shapes[OUTPUT] = shapes[EMBEDDING]
    for number in range(settings["num_hidden_layers"]):
        layer = _norms(hidden, "input_layernorm", "post_attention_layernorm")
        shapes |= _under(f"model.layers.{number}", layer | LAYERS[settings["model_type"]](settings, number))
    return shapes


def _qwen3_moe(settings: Settings, number: int) -> Shapes:
    return _attention(settings, qk_norm=True) | _experts(settings, settings["num_experts"])


def _glm4(settings: Settings, number: int) -> Shapes:
    hidden, inner = settings["hidden_size"], settings["intermediate_size"]
    mlp: Shapes = {"mlp.gate_up_proj.weight": (2 * inner, hidden), "mlp.down_proj.weight": (hidden, inner)}
    return _attention(settings) | mlp | _norms(hidden, "post_self_attn_layernorm", "post_mlp_layernorm")


def _glm4_moe(settings: Settings, number: int) -> Shapes:
    return _attention(settings) | _deepseek_mlp(settings, number)


def _deepseek_v3(settings: Settings, number: int) -> Shapes:
    hidden, heads = settings["hidden_size"], settings["num_attention_heads"]
    plain, turned, value = settings["qk_nope_head_dim"], settings["qk_rope_head_dim"], settings["v_head_dim"]
    q_rank, kv_rank = settings["q_lora_rank"], settings["kv_lora_rank"]
    attention = _norms(kv_rank, "kv_a_layernorm") | {
        "kv_a_proj_with_mqa.weight": (kv_rank + turned, hidden),
        "kv_b_proj.weight": (heads * (plain + value), kv_rank),
        "o_proj.weight": (hidden, heads * value),
    }
    if q_rank:
        attention |= {"q_a_proj.weight": (q_rank, hidden), "q_b_proj.weight": (heads * (plain + turned), q_rank)}
        attention |= _norms(q_rank, "q_a_layernorm")
    else:
        attention["q_proj.weight"] = (heads * (plain + turned), hidden)
    return _under("self_attn", attention) | _deepseek_mlp(settings, number)


LAYERS: dict[str, Callable[[Settings, int], Shapes]] = {
    "qwen3_moe": _qwen3_moe,
    "glm4": _glm4,
    "glm4_moe": _glm4_moe,
    "deepseek_v3": _deepseek_v3,
}


def head_dim(settings: Settings) -> int:
    return settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"]


def _attention(settings: Settings, qk_norm: bool = False) -> Shapes:
    hidden, head = settings["hidden_size"], head_dim(settings)
    queries, keys = head * settings["num_attention_heads"], head * settings["num_key_value_heads"]
    shapes: Shapes = {"o_proj.weight": (hidden, queries)}
    for name, outputs in {"q_proj": queries, "k_proj": keys, "v_proj": keys}.items():
        shapes[f"{name}.weight"] = (outputs, hidden)
        if settings.get("attention_bias", settings["model_type"] == "glm4"):
            shapes[f"{name}.bias"] = (outputs,)
    return _under("self_attn", shapes | (_norms(head, "q_norm", "k_norm") if qk_norm else {}))


def _deepseek_mlp(settings: Settings, number: int) -> Shapes:
    hidden, experts = settings["hidden_size"], settings["n_routed_experts"]
    if number < settings["first_k_dense_replace"]:
        return _mlp("mlp", hidden, settings["intermediate_size"])
    shared = _mlp("mlp.shared_experts", hidden, settings["moe_intermediate_size"] * settings["n_shared_experts"])
    return _experts(settings, experts) | shared | {"mlp.gate.e_score_correction_bias": (experts,)}


def _experts(settings: Settings, count: int) -> Shapes:
    shapes: Shapes = {"mlp.gate.weight": (count, settings["hidden_size"])}
    for expert in range(count):
        shapes |= _mlp(f"mlp.experts.{expert}", settings["hidden_size"], settings["moe_intermediate_size"])
    return shapes


def _mlp(name: str, hidden: int, inner: int) -> Shapes:
    up, down = (inner, hidden), (hidden, inner)
    return _under(name, {"gate_proj.weight": up, "up_proj.weight": up, "down_proj.weight": down})


def _norms(size: int, *names: str) -> Shapes:
    return {f"{name}.weight": (size,) for name in names}


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}
