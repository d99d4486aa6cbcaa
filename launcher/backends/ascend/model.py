"""A job's model as MindFormers must be told of it, or the reason why it would run that model wrongly."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from launcher.backends.ascend import families
from launcher.backends.ascend.families import Settings, Shapes
from launcher.checkpoint.folder import model_folder, weights_path
from launcher.checkpoint.weights import Weights
from launcher.config import Config
from launcher.errors import InputError
from launcher.files import read_json
from launcher.models.spec import FAMILIES, MAX_LAYERS, ModelSpec, rope_settings

MAX_EXPERTS = 1024
ANOTHER = "use another model of the family"
RESTORE = "restore the model's own config.json"
# MindFormers' config classes skip these keys or misread them, so what they say is restated under others.
RESTATED = {"rope_parameters", "rope_scaling", "dtype", "layer_types", "sliding_window", "use_sliding_window"}
# MindFormers builds its model as if these keys had these values. With use_qk_norm it never loads the norms' weights.
ASSUMED = {
    "mlp_only_layers": [],
    "decoder_sparse_step": 1,
    "use_sliding_window": False,
    "use_qk_norm": False,
    "scoring_func": "sigmoid",
    "rope_interleave": True,
}
LEGACY_NAMES = {
    "num_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "multi_query_group_num": "num_key_value_heads",
    "num_layers": "num_hidden_layers",
}


@dataclass(frozen=True)
class Model:
    settings: Settings
    """A config.json that MindFormers reads correctly, with `model.model_config` laid over it."""
    context_length: int
    shapes: Shapes = field(default_factory=dict)
    """Empty where only MindFormers knows them, as for a legacy model."""

    @classmethod
    def read(cls, config: Config) -> Self:
        section = config.to_dict().get("model") or {}
        given = {key: value for key, value in (section.get("model_config") or {}).items() if value is not None}
        if config.use_legacy:
            if not (section.get("arch") and given.get("type")):
                fix = "set use_legacy: False to build the model from its config.json, or add both keys"
                raise InputError("a legacy model needs model.arch and model.model_config.type", "use_legacy", fix)
            settings = {LEGACY_NAMES.get(key, key): value for key, value in given.items()}
            return cls(settings, config.model.settings.seq_length or 2048)

        from_scratch = "model_type" in given and not config.pretrained_model_dir
        path = Path("model.model_config") if from_scratch else model_folder(config) / "config.json"
        published = {"max_position_embeddings": given.get("seq_length", 4096)} if from_scratch else read_json(path)
        settings = published | given
        if isinstance(settings.get("architectures"), str):
            settings["architectures"] = [settings["architectures"]]
        if quantization := settings.get("quantization_config"):
            raise InputError(f"quantized weights are not supported: {quantization!r:.80}", path, "use bfloat16 weights")
        family = str(settings.get("model_type"))
        if family not in FAMILIES and family not in families.LAYERS:
            fix = f"use one of {', '.join([*FAMILIES, *families.LAYERS])}, or a legacy config"
            raise InputError(f"model_type {family} is not supported on Ascend", path, fix)
        if from_scratch and family not in FAMILIES:  # MindFormers' classes have defaults for what the YAML leaves out
            return cls(settings | {"torch_dtype": None}, settings["max_position_embeddings"])
        try:
            return cls._dense(settings, path) if family in FAMILIES else cls._other(settings, path)
        except KeyError as error:
            raise InputError(f"{error.args[0]} is missing", path, RESTORE) from None
        except (TypeError, ZeroDivisionError) as error:
            raise InputError(f"a size is not a positive whole number ({error})", path, RESTORE) from None

    @classmethod
    def _dense(cls, settings: Settings, path: Path) -> Self:
        if settings.get("hidden_act") in ("swiglu", "fusedswiglu"):  # MindFormers' names for the same gate
            settings["hidden_act"] = "silu"
        try:
            spec = ModelSpec.parse(settings, path)
        except InputError as error:  # its advice is to run on Ascend
            cause = error.cause.replace("the CPU decoder", "MindFormers").replace(", or run on Ascend", "")
            raise InputError(cause, error.where, error.fix and RESTORE) from None
        settings = FAMILIES[spec.family].defaults | settings
        for key in ("attention_bias", "mlp_bias"):
            if getattr(spec, key) and spec.family != "qwen2":
                raise InputError(f"MindFormers would leave out the biases of {key}", path, "run this model on a CPU")
        restated = {
            "num_key_value_heads": spec.kv_heads,
            "head_dim": spec.head_dim,
            "max_position_embeddings": spec.max_position_embeddings,
            "hidden_act": "silu",
            "architectures": ["Qwen3ForCausalLM"],
        }
        if spec.family != "qwen3":
            # MindFormers has only a legacy Llama, but Llama and Mistral are Qwen2 without the biases.
            restated |= {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
            restated["add_qkv_bias"] = spec.family == "qwen2"
            settings = {key: value for key, value in settings.items() if key != "attention_bias"}
        # MindFormers ignores sliding windows, which changes nothing while a text is no longer than the window.
        context_length = min([spec.context_length, *filter(None, spec.windows)])
        return cls(_restate(settings | restated, path), context_length, spec.tensor_shapes())

    @classmethod
    def _other(cls, settings: Settings, path: Path) -> Self:
        if "num_local_experts" in settings:  # transformers 5 renamed it
            settings["num_experts"] = settings.pop("num_local_experts")
        if settings["num_hidden_layers"] > MAX_LAYERS or expert_count(settings) > MAX_EXPERTS:
            raise InputError(f"more than {MAX_LAYERS} layers or {MAX_EXPERTS} experts", path, RESTORE)
        for key, assumed in ASSUMED.items():
            if settings.get(key) not in (None, assumed):
                raise InputError(f"MindFormers computes a model with {key}: {settings[key]} wrongly", path, ANOTHER)
        settings = _restate(settings, path)
        if settings["model_type"] == "deepseek_v3":
            # transformers 5 saves these two, which follow from other keys, and MindFormers takes them for a conflict.
            settings = {key: value for key, value in settings.items() if key not in ("head_dim", "qk_head_dim")}
            yarn = settings.get("rope_scaling", {})
            if not yarn.get("mscale") or yarn["mscale"] != yarn.get("mscale_all_dim"):
                cause = "MindFormers scales this model's attention rightly only for yarn with mscale = mscale_all_dim"
                raise InputError(cause, path, ANOTHER)
        shapes, context_length = families.tensor_shapes(settings), settings["max_position_embeddings"]
        for size in {context_length}.union(*shapes.values()):
            if type(size) is not int or size < 1:
                raise TypeError(f"{size!r:.40}")
        return cls(settings, context_length, shapes)

    @property
    def family(self) -> str:
        return self.settings.get("model_type", "legacy")

    def tensor_shapes(self) -> Shapes:
        return dict(self.shapes)

    def open_weights(self, config: Config) -> Weights | None:
        """The job's Hugging Face weights, checked. None for a checkpoint of MindFormers' own, or for no weights."""
        if not self.shapes or not (config.pretrained_model_dir or config.load_checkpoint):
            return None
        path, training = weights_path(config), config.mode.trains
        if training and (is_training_checkpoint(path) or self._starts_from_scratch(config, path)):
            return None
        weights = Weights(path)
        if "embedding.word_embeddings.weight" in weights:
            if not training and any(".lora_" in name for name in weights):
                fix = "give the base model, and the adapter in adapter_dir"
                raise InputError("MindFormers would leave out this checkpoint's LoRA matrices", path, fix)
            return None
        if training and self.family == "deepseek_v3":
            fix = "convert them with MindFormers' toolkit, and name the result in load_checkpoint"
            raise InputError("MindFormers cannot train DeepSeek-V3 from Hugging Face weights", path, fix)
        # Layers past the last guess further tokens in training. They are optional.
        first, spare = self.settings["num_hidden_layers"], self.settings.get("num_nextn_predict_layers") or 0
        if spare not in range(MAX_LAYERS + 1):
            raise InputError(
                f"num_nextn_predict_layers is {spare!r:.40}", model_folder(config) / "config.json", RESTORE
            )
        prefixes = tuple(f"model.layers.{first + number}." for number in range(int(spare)))
        optional = {name: shape for name, shape in weights.shapes.items() if name.startswith(prefixes)}
        weights.check(replace(self, shapes=self.shapes | optional))
        return weights

    @staticmethod
    def _starts_from_scratch(config: Config, path: Path) -> bool:
        has_weights = any(file.suffix in (".safetensors", ".bin") for file in path.glob("*"))
        return config.mode.allows_random_weights and not config.load_checkpoint and not has_weights


def expert_count(settings: Settings) -> int:
    return settings.get("num_experts") or settings.get("n_routed_experts") or 0


def is_training_checkpoint(path: Path) -> bool:
    """Whether MindFormers' trainer wrote this folder, in its older layout or its newer."""
    return any((path / name).exists() for name in ("rank_0", "common.json", "latest_checkpointed_iteration.txt"))


def _restate(settings: Settings, path: Path) -> Settings:
    """The keys of transformers 4. MindFormers ignores `rope_parameters`, and takes `rope_theta` to be 10000."""
    rope = rope_settings(settings)
    if not isinstance(rope, dict):
        raise InputError("rope_scaling and rope_parameters must be objects", path, RESTORE)
    restated = {key: value for key, value in settings.items() if key not in RESTATED}
    restated["torch_dtype"] = settings.get("dtype") or settings.get("torch_dtype")
    restated |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    kind = rope.pop("rope_type", "default")
    if kind == "default":
        return restated
    if kind != "yarn" or "attention_factor" in rope or rope.pop("truncate", True) is False:
        raise InputError(
            f"MindFormers does not compute this {kind} rope_scaling as transformers does",
            path,
            "run on a CPU; for Llama 3, a legacy config with extend_method: LLAMA3 runs on Ascend",
        )
    scaling = {"beta_fast": 32, "beta_slow": 1} | rope | {"type": "yarn", "factor": rope["factor"]}
    return restated | {"rope_scaling": scaling}
