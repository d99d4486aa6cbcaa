"""AdamW, as PyTorch and MindFormers define it. MindSpore's AdamWeightDecay lacks the bias correction."""

import math
from typing import NamedTuple, Self

import numpy as np

from launcher.config.sections.training import Optimizer, RunnerWrapper


class State(NamedTuple):
    """A step makes a new one, so whenever a run is interrupted its state is whole."""

    step: int
    values: np.ndarray
    mean: np.ndarray
    mean_square: np.ndarray

    @classmethod
    def start(cls, values: np.ndarray) -> Self:
        return cls(0, values, np.zeros_like(values), np.zeros_like(values))


def clip(gradient: np.ndarray, settings: RunnerWrapper) -> float:
    """Scale the gradient down if it is too long. Returns the norm that it had."""
    norm = math.sqrt(np.square(gradient).sum(dtype=np.float64))  # BLAS would leave its threads spinning
    if settings.use_clip_grad and (factor := settings.max_grad_norm / (norm + 1e-6)) < 1:
        gradient *= factor
    return norm


def adamw(state: State, gradient: np.ndarray, rate: float, settings: Optimizer) -> State:
    step, (first, second) = state.step + 1, settings.betas
    mean = first * state.mean + (1 - first) * gradient
    mean_square = second * state.mean_square + (1 - second) * gradient * gradient
    divisor = np.sqrt(mean_square / (1 - second**step)) + settings.eps
    values = state.values * (1 - rate * settings.weight_decay) - rate / (1 - first**step) * mean / divisor
    return State(step, values, mean, mean_square)
