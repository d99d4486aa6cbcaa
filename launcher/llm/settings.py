"""How to decode: the model's generation_config.json, the job's generation_config over it, a request's own on top."""

import hashlib
import logging
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from launcher.checkpoint.folder import optional_json
from launcher.config import Config, GenerationConfig, parse_section
from launcher.engine.types import Sampling
from launcher.errors import InputError

log = logging.getLogger(__name__)

MAX_SAMPLES = 4096
SAMPLING_KEYS = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
"""The keys that only sampling reads, with the values that change nothing."""
MODEL_KEYS = ("do_sample", *SAMPLING_KEYS, "repetition_penalty", "presence_penalty", "max_new_tokens", "stop_strings")
LACKING_KEYS = {
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "typical_p": 1,
    "bad_words_ids": [],
    "suppress_tokens": [],
}
"""Decoding that a model's file may ask for and we do not do, with the values that turn it off."""


class RequestSettings(GenerationConfig):
    seed: int | None = Field(None, ge=0, lt=2**63)


@dataclass(frozen=True)
class Settings:
    given: dict[str, Any]
    """The keys of all layers so far."""

    @classmethod
    def of_job(cls, config: Config, folder: Path | None) -> Self:
        file = optional_json(folder, "generation_config.json") if folder else {}
        if lacking := [key for key, off in LACKING_KEYS.items() if file.get(key) not in (None, off)]:
            _warn_once(f"not supported, so not used, from the model's generation_config.json: {', '.join(lacking)}")
        shipped = {key: file[key] for key in MODEL_KEYS if file.get(key) is not None}
        if shipped.get("top_k") == -1:  # vLLM's way to write "all"
            shipped["top_k"] = 0
        try:
            model = parse_section(GenerationConfig, shipped).model_dump(exclude_none=True)
        except InputError as error:
            raise InputError(str(error), f"{folder}/generation_config.json") from None
        return cls(model | {"seed": config.seed})._under(config.generation_config)

    def under(self, changes: Mapping[str, Any]) -> Self:
        return self._under(parse_section(RequestSettings, changes)) if changes else self

    def _under(self, section: GenerationConfig) -> Self:
        layer = section.model_dump(exclude_none=True)
        given = self.given | layer
        if "max_length" in layer and "max_new_tokens" not in layer:
            given.pop("max_new_tokens", None)
        if given.get("num_return_sequences", 1) > MAX_SAMPLES:
            raise InputError(f"must be at most {MAX_SAMPLES}", "num_return_sequences")
        shaping = [key for key in SAMPLING_KEYS if layer.get(key, 0) not in (0, 1)]
        # Whoever asks for a temperature means to sample, unless they say otherwise in the same place.
        if (shaping or layer.get("temperature")) and "do_sample" not in layer:
            given["do_sample"] = True
        settings = replace(self, given=given)
        if settings.is_greedy:
            if shaping:
                _warn_once(f"{', '.join(shaping)}: no effect, since do_sample: False or temperature: 0 means greedy")
            if layer.get("num_return_sequences", 1) > 1:
                _warn_once("greedy decoding gives the same answer every time: set do_sample: True for different ones")
        return settings

    @property
    def is_greedy(self) -> bool:
        return not self.given.get("do_sample") or self.given.get("temperature") == 0

    @property
    def samples(self) -> int:
        return self.given.get("num_return_sequences", 1)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return self.given.get("stop_strings", ())

    @property
    def own_stop_ids(self) -> tuple[int, ...]:
        return self.given.get("eos_token_id", ())

    def sampling(
        self, prompt_length: int, context_length: int, model_stops: frozenset[int], other_stops: Sequence[int]
    ) -> Sampling:
        given = self.given
        most = given.get("max_new_tokens") or (given["max_length"] - prompt_length if "max_length" in given else 512)
        if most < 1:
            cause = f"the prompt has {prompt_length:,} tokens, and max_length is {given['max_length']:,}"
            raise InputError(cause, fix="raise max_length, or set max_new_tokens instead")
        shaping = {} if self.is_greedy else {key: given.get(key, neutral) for key, neutral in SAMPLING_KEYS.items()}
        return Sampling(
            max_new_tokens=min(most, context_length - prompt_length),
            stop_ids=(frozenset() if given.get("ignore_eos") else model_stops).union(self.own_stop_ids, other_stops),
            repetition_penalty=given.get("repetition_penalty", 1.0),
            presence_penalty=given.get("presence_penalty", 0.0),
            logprobs=given.get("logprobs", False),
            **shaping,
        )

    def seed(self, prompt: Sequence[int], sample: int, request_id: object) -> int:
        """A request's random stream. Its position plays no part, so batching, resuming and sharding change nothing."""
        if self.is_greedy:
            return 0
        stream = hashlib.blake2b(repr((self.given["seed"], sample, request_id)).encode(), digest_size=8)
        stream.update(array("I", prompt))
        return int.from_bytes(stream.digest(), "little")


@cache
def _warn_once(message: str) -> None:
    log.warning(message)
