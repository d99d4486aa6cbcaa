"""Choosing one request's tokens, in transformers' order: penalties, temperature, top_k, top_p, min_p."""

import math
from random import Random

import numpy as np

from launcher.engine.types import Request
from launcher.errors import JobError

STRIPES = 1024
FIRST_LOOK = 128
NOT_FINITE = "the model's logits are not finite numbers: its weights or its adapter are damaged"


class Sampler:
    """Draws one random number for each token, so the answer does not depend on how its passes were grouped."""

    def __init__(self, request: Request) -> None:
        self._settings = settings = request.sampling
        self._random = Random(request.seed) if settings.temperature else None
        self._seen = set(request.prompt) if settings.repetition_penalty != 1 else set()
        self._said: set[int] = set()

    def choose(self, logits: np.ndarray) -> int:
        """The next token. `logits` is overwritten."""
        self._penalize(logits)
        token = int(logits.argmax())
        if not math.isfinite(logits[token]):
            raise JobError(NOT_FINITE)
        if self._random:
            token = self._draw(logits, logits[token], self._random.random())
        self._seen.add(token)
        self._said.add(token)
        return token

    def _penalize(self, logits: np.ndarray) -> None:
        if (penalty := self._settings.repetition_penalty) != 1:
            seen = np.fromiter(self._seen, np.int64)
            seen = seen[seen < len(logits)]
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if penalty := self._settings.presence_penalty:
            logits[np.fromiter(self._said, np.int64)] -= penalty

    def _draw(self, logits: np.ndarray, best: float, chance: float) -> int:
        settings = self._settings
        tokens = None
        if 0 < settings.top_k < len(logits):
            tokens = largest(logits, settings.top_k)
            logits = logits[tokens]
        with np.errstate(over="ignore"):
            weights = np.exp((logits - best) / np.float32(max(settings.temperature, 1e-30)))
        kept = _nucleus(weights, settings.top_p) if settings.top_p < 1 else None
        if settings.min_p:
            weights[weights < settings.min_p] = 0  # the best token's weight is 1
        index = _pick(weights, chance) if kept is None else kept[_pick(weights[kept], chance)]
        return int(index if tokens is None else tokens[index])


def log_normalizers(logits: np.ndarray) -> np.ndarray:
    """What to subtract from each row of logits to get log-probabilities."""
    best = logits.max(axis=-1, keepdims=True)
    return best[..., 0] + np.log(np.exp(logits - best).sum(axis=-1))


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` largest values and of any that tie with them, in rising order of index."""
    if count * 4 > STRIPES or len(values) < STRIPES:
        return np.flatnonzero(values >= _nth_largest(values, count))
    # The maxima of interleaved stripes take one vector pass, and their nth largest is a floor for the nth of all.
    maxima = values[: len(values) // STRIPES * STRIPES].reshape(-1, STRIPES).max(axis=0)
    candidates = np.flatnonzero(values >= _nth_largest(maxima, count))
    return candidates[values[candidates] >= _nth_largest(values[candidates], count)]


def _nth_largest(values: np.ndarray, count: int) -> float:
    return np.partition(values, -count)[-count]


def _nucleus(weights: np.ndarray, top_p: float) -> np.ndarray:
    """The indices of the fewest weights that hold `top_p` of the total."""
    total = float(weights.sum())
    candidates = largest(weights, FIRST_LOOK) if len(weights) > FIRST_LOOK else np.arange(len(weights))
    if weights[candidates].sum() < top_p * total:
        # Weights under this floor cannot add up to what the nucleus leaves out.
        candidates = np.flatnonzero(weights >= (1 - top_p) * total / len(weights))
    ranked = np.sort(weights[candidates])[::-1]
    count = min(int(ranked.cumsum(dtype=np.float64).searchsorted(top_p * total)), len(ranked) - 1)
    return candidates[weights[candidates] >= ranked[count]]


def _pick(weights: np.ndarray, chance: float) -> int:
    """The index at which the running total passes `chance` of the whole. Such totals are slow, so in two steps."""
    if len(weights) <= STRIPES:
        totals = weights.cumsum(dtype=np.float64)
        return int(totals.searchsorted(chance * totals[-1], side="right"))
    totals = np.append(0, np.add.reduceat(weights, range(0, len(weights), STRIPES)).cumsum(dtype=np.float64))
    target = chance * totals[-1]
    part = int(totals.searchsorted(target, side="right")) - 1
    within = (target - totals[part]) / (totals[part + 1] - totals[part])
    return part * STRIPES + _pick(weights[part * STRIPES : (part + 1) * STRIPES], min(within, 1 - 2**-53))
