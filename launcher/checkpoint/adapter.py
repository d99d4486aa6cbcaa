"""LoRA adapters in PEFT's format, and weights with one merged in."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import regex
from safetensors.numpy import save

from launcher.checkpoint.tensor_file import write_tensors
from launcher.checkpoint.weights import Weights, dtype_named
from launcher.config import Config
from launcher.config.sections.training import Lora
from launcher.errors import InputError
from launcher.files import read_json, write_json
from launcher.models.spec import ModelSpec

SETTINGS, TENSORS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
MAX_SETTING = 10**9
SAVE_AGAIN = "save the adapter again"
MERGE_WITH_PEFT = "merge it with PEFT's merge_and_unload(), and use the result as the model"
# These make an adapter more than a scaled product added to the published weights, as do most use_* and *_config keys.
VARIANTS = ("alora_invocation_tokens", "layer_replication", "lora_bias", "target_parameters", "trainable_token_indices")
PLAIN = ("use_rslora", "eva_config", "megatron_config", "runtime_config")
STARTS_THAT_KEEP_THE_WEIGHTS = (True, False, None, "gaussian", "eva", "orthogonal")


class Pair(NamedTuple):
    """What is added to one projection: b @ a, times the scale."""

    a: np.ndarray
    b: np.ndarray
    alpha: float

    @property
    def rank(self) -> int:
        return len(self.a)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True)
class Adapter:
    pairs: Mapping[str, Pair]
    """In float32, by projection, such as model.layers.0.self_attn.q_proj."""

    @classmethod
    def new(cls, spec: ModelSpec, lora: Lora, seed: int) -> Self:
        """One that changes nothing yet. As in PEFT, A is uniform within 1 / sqrt(inputs) and B is zero."""
        random, pairs = np.random.default_rng(seed), {}
        for name, (outputs, inputs) in _projections(spec).items():
            if name.endswith(lora.target_modules):
                a = random.uniform(-(inputs**-0.5), inputs**-0.5, (lora.rank, inputs)).astype(np.float32)
                pairs[name] = Pair(a, np.zeros((outputs, lora.rank), np.float32), lora.alpha)
        return cls(pairs)

    @classmethod
    def read(cls, folder: Path, spec: ModelSpec) -> Self:
        settings, tensors = _open(folder)
        rank_of = _per_projection(settings, "r", "rank_pattern", folder / SETTINGS)
        alpha_of = _per_projection(settings, "lora_alpha", "alpha_pattern", folder / SETTINGS)
        pairs, unread = {}, set(tensors)
        for name, (outputs, inputs) in _projections(spec).items():
            keys = _keys(name)
            if unread.isdisjoint(keys):
                continue
            rank, alpha = rank_of(name), alpha_of(name)
            for key, shape in zip(keys, [(rank, inputs), (outputs, rank)], strict=True):
                if tensors.shapes.get(key) != shape:
                    found = f"has shape {list(tensors.shapes[key])}" if key in tensors else "is missing"
                    cause = f"the adapter does not fit the model: {key} {found}, and should be {list(shape)}"
                    raise InputError(cause, folder, _use_its_model(settings))
            a, b = (np.array(tensors[key], np.float32) for key in keys)
            if not (np.isfinite(a).all() and np.isfinite(b).all()):
                raise InputError(f"{name} holds NaN or infinity", folder, "train again, at a lower learning rate")
            pairs[name] = Pair(a, b, alpha * math.sqrt(rank) if settings.get("use_rslora") else alpha)
            unread -= set(keys)
        if unread and regex.search(r"_proj\.lora_[AB]\.weight$", min(unread)):
            raise InputError(f"the model has no place for {min(unread)}", folder, _use_its_model(settings))
        if unread:
            cause = f"only LoRA matrices of the layers' projections are supported, and this adapter has {min(unread)}"
            raise InputError(cause, folder, MERGE_WITH_PEFT)
        if not pairs:
            raise InputError("holds no tensors", folder / TENSORS, SAVE_AGAIN)
        return cls(pairs)

    def write(self, folder: Path, base_model: str = "", dropout: float = 0.0) -> None:
        first = next(iter(self.pairs.values()))
        kinds = sorted({name.rpartition(".")[2] for name in self.pairs})
        layers = sorted({int(name.split(".")[2]) for name in self.pairs})
        settings = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base_model or None,
            "r": first.rank,
            "lora_alpha": int(first.alpha) if first.alpha % 1 == 0 else first.alpha,
            "lora_dropout": dropout,
            "bias": "none",
            "target_modules": kinds if len(self.pairs) == len(kinds) * len(layers) else list(self.pairs),
            "rank_pattern": {name: pair.rank for name, pair in self.pairs.items() if pair.rank != first.rank},
            "alpha_pattern": {name: pair.alpha for name, pair in self.pairs.items() if pair.alpha != first.alpha},
        }
        tensors = {
            key: np.ascontiguousarray(matrix, np.float32)
            for name, pair in self.pairs.items()
            for key, matrix in zip(_keys(name), (pair.a, pair.b), strict=True)
        }
        write_json(folder / SETTINGS, settings)
        (folder / TENSORS).write_bytes(save(tensors, metadata={"format": "pt"}))

    def flatten(self) -> np.ndarray:
        """Every value in one vector: each pair's A and then its B, row by row."""
        return np.concatenate([matrix.ravel() for pair in self.pairs.values() for matrix in (pair.a, pair.b)])

    def unflatten(self, values: np.ndarray) -> "Adapter":
        """An adapter of this shape, whose matrices are views of the vector."""
        pairs = {}
        for name, (a, b, alpha) in self.pairs.items():
            own_a, own_b, values = np.split(values, [a.size, a.size + b.size])
            pairs[name] = Pair(own_a.reshape(a.shape), own_b.reshape(b.shape), alpha)
        return Adapter(pairs)

    def merge(self, name: str, weight: np.ndarray) -> np.ndarray:
        """The checkpoint's tensor of this name with the adapter's change, if it has one, and then in float32."""
        pair = self.pairs.get(name.removesuffix(".weight"))
        return weight if pair is None else weight.astype(np.float32) + (pair.b * np.float32(pair.scale)) @ pair.a


class Merged(Mapping[str, np.ndarray]):
    """Weights that take on an adapter as they are read."""

    def __init__(self, weights: Mapping[str, np.ndarray], adapter: Adapter) -> None:
        self._weights, self._adapter = weights, adapter

    def __getitem__(self, name: str) -> np.ndarray:
        return self._adapter.merge(name, self._weights[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)


def write_adapter(matrices: Mapping[str, tuple[np.ndarray, np.ndarray]], config: Config, folder: Path) -> None:
    """Save A and B of each projection, which MindFormers trained under the config's `lora` section."""
    assert config.lora
    pairs = {name: Pair(a, b, config.lora.alpha) for name, (a, b) in matrices.items()}
    Adapter(pairs).write(folder, config.pretrained_model_dir, config.lora.dropout)


def write_merged(weights: Weights, adapter: Adapter, folder: Path, dtype: str | None = None) -> None:
    """Write model.safetensors, in `dtype` or each tensor's own."""
    kinds = {name: dtype_named(dtype) if dtype else weights.dtype(name) for name in weights}

    def merged(name: str) -> np.ndarray:
        stored = weights[name]
        with np.errstate(over="ignore", invalid="ignore"):
            values = adapter.merge(name, stored).astype(kinds[name], copy=False)
        if values is not stored and not np.isfinite(values).all():
            cause = f"{name} would hold NaN or infinity as {kinds[name]}"
            raise InputError(cause, weights.path, "check the adapter, or set model.model_config.compute_dtype: float32")
        return values

    write_tensors(folder / "model.safetensors", weights.shapes, kinds, merged)


def _projections(spec: ModelSpec) -> dict[str, tuple[int, ...]]:
    shapes = spec.tensor_shapes().items()
    return {name.removesuffix(".weight"): shape for name, shape in shapes if name.endswith("_proj.weight")}


def _keys(projection: str) -> list[str]:
    return [f"{PREFIX}{projection}.lora_{letter}.weight" for letter in "AB"]


def _open(folder: Path) -> tuple[dict[str, Any], Weights]:
    if not (folder / SETTINGS).is_file():
        near = [path for path in (folder / "adapter", folder.parent) if (path / SETTINGS).is_file()]
        fix = f"give {near[0]}" if near else "give the folder that a fine-tuning run or PEFT's save_pretrained wrote"
        raise InputError(f"there is no {folder / SETTINGS}", "adapter_dir", fix)
    settings = read_json(folder / SETTINGS)
    unsupported = [
        key
        for key, value in settings.items()
        if value and key not in PLAIN and (key in VARIANTS or key.startswith("use_") or key.endswith("_config"))
    ]
    if settings.get("init_lora_weights") not in STARTS_THAT_KEEP_THE_WEIGHTS:
        unsupported.append("init_lora_weights")
    if settings.get("peft_type") != "LORA":
        unsupported = ["peft_type"]
    if unsupported:
        cause = f"only plain LoRA is supported, and {unsupported[0]} is {settings.get(unsupported[0])!r:.80}"
        raise InputError(cause, folder / SETTINGS, MERGE_WITH_PEFT)
    if not (folder / TENSORS).is_file():
        raise InputError(f"there is no {TENSORS}", folder, "save the adapter with safe_serialization=True")
    return settings, Weights(folder / TENSORS)


def _per_projection(settings: dict[str, Any], key: str, table: str, path: Path) -> Callable[[str], float]:
    """A projection's rank or alpha is that of the first pattern to match the end of its name, or the common one."""
    try:
        patterns = [(regex.compile(rf"(.*\.)?({end})$"), value) for end, value in (settings.get(table) or {}).items()]
    except (AttributeError, OverflowError, RecursionError, regex.error):
        raise InputError(f"{table} must map regular expressions to numbers", path, SAVE_AGAIN) from None

    def value_of(projection: str) -> float:
        matches = (value for pattern, value in patterns if pattern.match(projection, timeout=1))
        try:
            value = next(matches, settings.get(key))
        except TimeoutError:
            raise InputError(f"a pattern in {table} takes over a second to match", path, "simplify it") from None
        if not (isinstance(value, int | float) and 0 < value <= MAX_SETTING):
            raise InputError(
                f"{key} must be a positive number up to {MAX_SETTING:,}, not {value!r:.80}", path, SAVE_AGAIN
            )
        return value

    return value_of


def _use_its_model(settings: dict[str, Any]) -> str:
    name = settings.get("base_model_name_or_path")
    return "use the model that the adapter was trained on" + (f", {name}" if name else "")
