"""What config.json says about a model, for the families that the CPU decoder runs."""

from dataclasses import dataclass, field
from os.path import lexists
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from launcher.errors import InputError, raise_together
from launcher.files import read_json
from launcher.models.rope import Rope

EMBEDDING = "model.embed_tokens.weight"
OUTPUT = "lm_head.weight"
MAX_LAYERS = 1024
_RESTORE = "restore the model's own config.json"

Dtype = Literal["bfloat16", "float16", "float32"]


@dataclass(frozen=True)
class Family:
    architecture: str
    qk_norm: bool = False
    qkv_bias: bool = False
    windows: Literal["none", "all", "upper"] = "none"
    """Which layers `sliding_window` applies to. Upper means from `max_window_layers`, with `use_sliding_window`."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """What transformers assumes where config.json is silent."""


_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
FAMILIES = {
    "llama": Family("LlamaForCausalLM", defaults={"max_position_embeddings": 2048}),
    "mistral": Family(
        "MistralForCausalLM",
        windows="all",
        defaults={"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8},
    ),
    "qwen2": Family("Qwen2ForCausalLM", qkv_bias=True, windows="upper", defaults=_QWEN),
    "qwen3": Family("Qwen3ForCausalLM", qk_norm=True, windows="upper", defaults=_QWEN | {"head_dim": 128}),
}


class ModelSpec(BaseModel):
    """The shape of a decoder. Each alias is the key in config.json."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    family: str = Field(alias="model_type")
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    layers: int = Field(alias="num_hidden_layers", gt=0, le=MAX_LAYERS)
    heads: PositiveInt = Field(alias="num_attention_heads")
    given_kv_heads: PositiveInt | None = Field(None, alias="num_key_value_heads")
    given_head_dim: PositiveInt | None = Field(None, alias="head_dim")
    max_position_embeddings: int = Field(gt=0, lt=2**31)
    norm_eps: float = Field(1e-6, alias="rms_norm_eps", gt=0, lt=1)
    tied: bool = Field(False, alias="tie_word_embeddings")
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    rope: Rope = Field(alias="rope_parameters")
    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 0
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None
    dtype: Dtype | None = Field(None, validation_alias=AliasChoices("dtype", "torch_dtype"))

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.parse(read_settings(folder), folder / "config.json")

    @classmethod
    def parse(cls, settings: dict[str, Any], path: Path) -> Self:
        settings = _family_of(settings, path).defaults | settings
        try:
            spec = cls.model_validate(settings | {"rope_parameters": rope_settings(settings)})
        except ValidationError as error:
            raise_together([_problem(path, detail) for detail in error.errors()])
        if spec.heads % spec.kv_heads:
            raise InputError("num_attention_heads is not a multiple of num_key_value_heads", path, _RESTORE)
        if spec.head_dim % 2:
            raise InputError(f"head_dim comes to {spec.head_dim}, but rope turns dimensions in pairs", path, _RESTORE)
        if spec.layer_types and len(spec.layer_types) != spec.layers:
            raise InputError("layer_types does not have num_hidden_layers entries", path, _RESTORE)
        return spec

    @property
    def kv_heads(self) -> int:
        return self.given_kv_heads or self.heads

    @property
    def head_dim(self) -> int:
        return self.given_head_dim or self.hidden_size // self.heads

    @property
    def context_length(self) -> int:
        stretched = self.rope.factor * self.rope.original_max_position_embeddings
        return max(self.max_position_embeddings, int(stretched) if self.rope.rope_type == "yarn" else 0)

    @property
    def windows(self) -> tuple[int | None, ...]:
        """For each layer, how many of the latest positions a token sees, itself included. None is all of them."""
        rule = FAMILIES[self.family].windows
        slides = [rule == "all"] * self.layers
        if rule == "upper" and self.use_sliding_window:
            slides = [layer >= self.max_window_layers for layer in range(self.layers)]
        if self.layer_types and (rule == "all" or (rule == "upper" and self.use_sliding_window)):
            slides = [kind == "sliding_attention" for kind in self.layer_types]
        return tuple(self.sliding_window if sliding else None for sliding in slides)

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that a checkpoint of this model must hold."""
        family, hidden, inner = FAMILIES[self.family], self.hidden_size, self.intermediate_size
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        qkv_bias = family.qkv_bias or self.attention_bias
        matrices = [
            ("self_attn.q_proj", queries, hidden, qkv_bias),
            ("self_attn.k_proj", keys, hidden, qkv_bias),
            ("self_attn.v_proj", keys, hidden, qkv_bias),
            ("self_attn.o_proj", hidden, queries, self.attention_bias and not family.qkv_bias),
            ("mlp.gate_proj", inner, hidden, self.mlp_bias),
            ("mlp.up_proj", inner, hidden, self.mlp_bias),
            ("mlp.down_proj", hidden, inner, self.mlp_bias),
        ]
        norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
        if family.qk_norm:
            norms |= {"self_attn.q_norm": self.head_dim, "self_attn.k_norm": self.head_dim}

        layer: dict[str, tuple[int, ...]] = {f"{name}.weight": (size,) for name, size in norms.items()}
        layer |= {f"{name}.weight": (outputs, inputs) for name, outputs, inputs, _ in matrices}
        layer |= {f"{name}.bias": (outputs,) for name, outputs, _, biased in matrices if biased}
        shapes = {f"model.layers.{n}.{name}": shape for n in range(self.layers) for name, shape in layer.items()}
        shapes |= {EMBEDDING: (self.vocab_size, hidden), "model.norm.weight": (hidden,)}
        return shapes if self.tied else shapes | {OUTPUT: (self.vocab_size, hidden)}


def read_settings(folder: Path) -> dict[str, Any]:
    if not lexists(folder / "config.json"):
        raise InputError("there is no config.json", folder, "give the folder of a Hugging Face model")
    return read_json(folder / "config.json")


def _family_of(settings: dict[str, Any], path: Path) -> Family:
    family = FAMILIES.get(str(settings.get("model_type")))
    architectures = settings.get("architectures")
    if family is None or architectures not in (None, [], [family.architecture]):
        raise InputError(
            f"the CPU decoder cannot run model_type {settings.get('model_type')} with architectures {architectures}",
            path,
            f"use one of {', '.join(known.architecture for known in FAMILIES.values())}, or run on Ascend",
        )
    if quantization := settings.get("quantization_config"):
        method = quantization.get("quant_method", "unnamed") if isinstance(quantization, dict) else quantization
        raise InputError(
            f"this is a quantized checkpoint (quantization_config: {method})",
            path,
            "use the model's unquantized weights; cpu.quantization: int8 quantizes them as they load",
        )
    return family


def rope_settings(settings: dict[str, Any]) -> object:
    scaling = settings.get("rope_scaling") or {}
    parameters = settings.get("rope_parameters") or {}
    if not isinstance(scaling, dict) or not isinstance(parameters, dict):
        return scaling or parameters
    merged = {key: settings.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    merged |= {"original_max_position_embeddings": settings["max_position_embeddings"]} | parameters | scaling
    # Model cards tell people to add rope_scaling by hand, so it wins over the rope_parameters that were saved.
    merged["rope_type"] = scaling.get("rope_type") or scaling.get("type") or parameters.get("rope_type")
    return {key: value for key, value in merged.items() if value is not None}


def _problem(path: Path, detail: Any) -> InputError:
    key = ".".join(map(str, detail["loc"]))
    if detail["type"] == "missing":
        return InputError(f"{key} is missing", path, _RESTORE)
    cause = f"the CPU decoder cannot run {key} = {detail['input']!r:.80}: {detail['msg']}"
    return InputError(cause, path, f"{_RESTORE}, or run on Ascend")
