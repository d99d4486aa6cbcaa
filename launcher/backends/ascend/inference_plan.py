"""The MindFormers config for inference, worked out without importing it."""

from dataclasses import asdict, dataclass
from typing import Self

from launcher.backends.ascend.batching import Capacity
from launcher.backends.ascend.families import Settings
from launcher.backends.ascend.model import Model
from launcher.backends.ascend.parallel import Degrees
from launcher.backends.ascend.settings import common_settings, in_model, overlay
from launcher.config import Config
from launcher.errors import InputError, raise_together

BATCH_SIZE = 64
BLOCK_SIZE = 32
CACHE_TOKENS = 32768


@dataclass(frozen=True)
class InferencePlan:
    model: Model
    degrees: Degrees
    capacity: Capacity
    settings: Settings

    @classmethod
    def make(cls, config: Config, cards: int) -> Self:
        model, degrees = Model.read(config), Degrees.read(config, cards)
        if config.use_legacy:
            defaults = in_model(use_past=True, is_dynamic=True, use_flash_attention=True)
        else:
            defaults = {"parallel": {"parallel_mode": "MANUAL_PARALLEL", "full_batch": False}}
        settings = common_settings(config, model, defaults)
        raise_together(
            degrees.inference_problems(cards) + degrees.model_problems(model, training=False) + _refusals(settings)
        )
        capacity = _capacity(config, model, settings)
        if not config.use_legacy:
            dtype = settings["model"]["model_config"]["compute_dtype"]
            settings = overlay(in_model(params_dtype=dtype, rotary_dtype=dtype), settings)
        # Replicas on one card each are separate programs, and MindFormers need not know of the others.
        fixed = {
            "run_mode": "predict",
            "use_parallel": degrees.model_parallel > 1,
            "parallel_config": asdict(degrees) | {"data_parallel": 1},
            **in_model(
                seq_length=_whole_blocks(capacity.context_length, capacity.block_size),
                block_size=capacity.block_size,
                num_blocks=capacity.num_blocks,
            ),
        }
        return cls(model, degrees, capacity, overlay(settings, fixed))


def _refusals(settings: Settings) -> list[InputError]:
    """Both would hand a logits processor the rows one by one, with nothing to tell them apart, or not at all."""
    places = {"postprocess_use_numpy": settings, "context.postprocess_use_numpy": settings["context"]}
    places["model.model_config.is_sample_acceleration"] = settings["model"]["model_config"]
    return [
        InputError("not supported, since mindlaunch chooses the tokens itself", key, "remove this key")
        for key, section in places.items()
        if section.get(key.rpartition(".")[2])
    ]


def _capacity(config: Config, model: Model, settings: Settings) -> Capacity:
    keys = settings["model"]["model_config"]
    block_size = _count(keys, "model.model_config.block_size", BLOCK_SIZE)
    asked = config.model.settings.seq_length
    cache_tokens = max(CACHE_TOKENS, min(asked or 0, model.context_length))
    num_blocks = _count(keys, "model.model_config.num_blocks", _whole_blocks(cache_tokens, block_size) // block_size)
    context_length = min(asked or num_blocks * block_size, model.context_length)
    if context_length > num_blocks * block_size:
        cause = f"{num_blocks} blocks of {block_size} cannot hold one text of seq_length {context_length}"
        raise InputError(cause, "model.model_config.num_blocks", "raise it, or leave it out")
    return Capacity(context_length, _count(settings, "predict_batch_size", BATCH_SIZE), num_blocks, block_size)


def _count(section: Settings, key: str, default: int) -> int:
    value = section.get(key.rpartition(".")[2], default)
    if type(value) is not int or value < 1:
        raise InputError(f"expected a whole number above 0, not {value!r}", key)
    return value


def _whole_blocks(tokens: int, block_size: int) -> int:
    """MindFormers' block tables have no place for a last block that is partly past `seq_length`."""
    return -(-tokens // block_size) * block_size
