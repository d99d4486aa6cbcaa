"""Rotary position embeddings: how fast each pair of a head's dimensions turns."""

import math
from typing import Literal, Self

import numpy as np
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, model_validator


class Rope(BaseModel):
    """`rope_scaling` with `rope_theta` (transformers 4), or `rope_parameters` (transformers 5)."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    rope_type: Literal["default", "linear", "llama3", "yarn"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: float = Field(10000.0, gt=1, le=1e30)
    partial_rotary_factor: float = Field(1.0, ge=1, le=1)
    factor: float = Field(1.0, gt=0, le=1e6)
    original_max_position_embeddings: int = Field(gt=0, lt=2**31)
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    @model_validator(mode="after")
    def _scaling_has_a_factor(self) -> Self:
        if self.rope_type != "default" and "factor" not in self.model_fields_set:
            raise ValueError(f"{self.rope_type} scaling needs a factor")
        return self

    def frequencies(self, head_dim: int) -> np.ndarray:
        """Radians per position. Scaling slows each pair by `factor`, wholly, partly or not at all."""
        pairs = np.arange(head_dim // 2)
        plain = self.rope_theta ** (-2 * pairs / head_dim)
        match self.rope_type:
            case "default":
                slowed = np.zeros(len(pairs))
            case "linear":
                slowed = np.ones(len(pairs))
            case "llama3":
                turns = self.original_max_position_embeddings * plain / math.tau
                slowed = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1, 0])
            case "yarn":
                first, last = self._pair_making(self.beta_fast, head_dim), self._pair_making(self.beta_slow, head_dim)
                if self.truncate:
                    first, last = math.floor(first), math.ceil(last)
                first, last = max(first, 0), min(last, head_dim - 1)
                slowed = np.clip((pairs - first) / ((last - first) or 0.001), 0, 1)
        return (plain * (1 - slowed + slowed / self.factor)).astype(np.float32)

    def rotations(self, positions: np.ndarray, frequencies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Cosines and sines, a row for each position. The angles are rounded to float32, as they were in training."""
        angles = np.outer(positions.astype(np.float32), frequencies).astype(np.float64)
        return (np.cos(angles) * self.gain).astype(np.float32), (np.sin(angles) * self.gain).astype(np.float32)

    @property
    def gain(self) -> float:
        """YaRN sharpens attention as it stretches the context."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor:
            return self.attention_factor
        stretch = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + stretch * self.mscale) / (1 + stretch * self.mscale_all_dim)
        return 1 + stretch

    def _pair_making(self, turns: float, head_dim: int) -> float:
        """Which pair turns this many times over the original context."""
        return head_dim / 2 * math.log(self.original_max_position_embeddings / (turns * math.tau), self.rope_theta)
