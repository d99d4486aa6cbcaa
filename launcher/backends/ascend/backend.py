"""MindFormers' model behind the Backend interface."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from launcher.backends.ascend import host, runtime
from launcher.backends.ascend.batching import Capacity
from launcher.backends.ascend.generation import Generation
from launcher.backends.ascend.inference_plan import InferencePlan
from launcher.backends.ascend.staging import stage_model
from launcher.config import Config
from launcher.engine.sampler import Sampler, log_normalizers
from launcher.engine.types import Event, FinishReason, Request

BATCHES_AHEAD = 4
"""How many batches of requests to gather, so that each batch can be made of like lengths."""


def load(config: Config, vocab_limit: int) -> "AscendBackend":
    plan = InferencePlan.make(config, host.worker_count())
    settings = plan.settings | stage_model(config, plan.model, runtime.work_folder(config))
    return AscendBackend(runtime.load_network(config, settings), plan.capacity, vocab_limit)


@dataclass(eq=False)
class Answer:
    request: Request
    sampler: Sampler
    tokens: list[int]
    end: int


@dataclass(eq=False)
class Scoring:
    tokens: Sequence[int]
    logprobs: list[float]

    @property
    def end(self) -> int:
        return len(self.tokens)


class AscendBackend:
    """The card computes logits. Tokens are chosen by the CPU engine's sampler, so settings mean the same on both."""

    def __init__(self, network: Any, capacity: Capacity, vocab_limit: int) -> None:
        self.network, self.context_length = network, capacity.context_length
        self._capacity, self._vocab_limit = capacity, vocab_limit
        self._answers: dict[Request, Answer] = {}
        self._batch: list[Answer] = []
        self._generation: Generation | None = None

    def has_room(self) -> bool:
        return len(self._answers) < BATCHES_AHEAD * self._capacity.batch_size

    def submit(self, request: Request) -> None:
        end = min(len(request.prompt) + request.sampling.max_new_tokens, self.context_length)
        self._answers[request] = Answer(request, Sampler(request), list(request.prompt), end)

    def cancel(self, request: Request) -> None:
        self._answers.pop(request, None)
        if not any(map(self._is_open, self._batch)):
            self._end_batch()

    def step(self) -> list[Event]:
        if not self._answers:
            return []
        try:
            generation = self._generation or self._start_batch()
            rows = zip(self._batch, generation.logits(), strict=True)
            events = [self._sample(answer, row) if self._is_open(answer) else None for answer, row in rows]
            tokens = [event.token_ids[0] if event and not event.finish_reason else None for event in events]
            if any(token is not None for token in tokens):
                generation.choose(tokens)
            else:
                self._end_batch()
        except BaseException:  # Ctrl-C in a chat, after which the backend goes on
            self._end_batch()
            raise
        return [event for event in events if event]

    def score(self, sequences: Sequence[Sequence[int]]) -> list[list[float]]:
        """MindFormers gives the logits of the last position only, so each text is fed to it token by token."""
        self._end_batch()
        scorings = [Scoring(tokens, []) for tokens in sequences]
        for batch in self._batches([scoring for scoring in scorings if scoring.end > 1]):
            self._score(batch)
        return [scoring.logprobs for scoring in scorings]

    def _batches(self, scorings: list[Scoring]) -> Iterator[list[Scoring]]:
        while scorings:
            yield (batch := self._capacity.next_batch(scorings))
            scorings = [scoring for scoring in scorings if scoring not in batch]

    def _score(self, batch: list[Scoring]) -> None:
        longest, end = max(scoring.end for scoring in batch), max(max(scoring.tokens) for scoring in batch) + 1
        with closing(Generation(self.network, [scoring.tokens[:1] for scoring in batch], longest, end)) as generation:
            for position in range(1, longest):
                for scoring, row in zip(batch, generation.logits(), strict=True):
                    if position < scoring.end:
                        scoring.logprobs.append(float(row[scoring.tokens[position]] - log_normalizers(row)))
                generation.choose([row.tokens[position] if position + 1 < row.end else None for row in batch])

    def _is_open(self, answer: Answer) -> bool:
        return self._answers.get(answer.request) is answer

    def _start_batch(self) -> Generation:
        self._batch = self._capacity.next_batch(list(self._answers.values()))
        longest = max(answer.end - len(answer.tokens) for answer in self._batch)
        self._generation = Generation(self.network, [row.tokens for row in self._batch], longest, self._vocab_limit)
        return self._generation

    def _end_batch(self) -> None:
        """Answers that are still open go on in a later batch, from the tokens that they have."""
        generation, self._generation, self._batch = self._generation, None, []
        if generation:
            generation.close()

    def _sample(self, answer: Answer, logits: np.ndarray) -> Event:
        settings, allowed = answer.request.sampling, logits[: self._vocab_limit]
        token = answer.sampler.choose(allowed.copy() if settings.logprobs else allowed)
        answer.tokens.append(token)
        finish_reason: FinishReason | None = None
        if token in settings.stop_ids or len(answer.tokens) == answer.end:
            finish_reason = "stop" if token in settings.stop_ids else "length"
            del self._answers[answer.request]
        logprobs = [float(logits[token] - log_normalizers(logits))] if settings.logprobs else []
        return Event(answer.request, [token], logprobs, finish_reason)
