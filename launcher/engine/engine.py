"""The backend that runs a model in this process. A step is schedule, run, sample."""

from collections import abc

import numpy as np

from launcher.engine.batch import Batch, Model, Span
from launcher.engine.blocks import blocks_for
from launcher.engine.sampler import NOT_FINITE, Sampler, log_normalizers
from launcher.engine.scheduler import Limits, Scheduler, Sequence
from launcher.engine.speculation import Guesser, HitRates
from launcher.engine.types import Event, FinishReason, Request
from launcher.errors import JobError

SCORE_CHUNK = 192
"""Scoring needs every row's logits, at up to 600 kB a row."""


class Engine:
    def __init__(self, model: Model, limits: Limits, vocab_limit: int | None = None) -> None:
        self.context_length = limits.context_length
        self._model, self._limits, self._vocab_limit = model, limits, vocab_limit
        self._scheduler = Scheduler(limits, model.free_rows)
        self._sequences: dict[Request, Sequence] = {}
        self._hit_rates = HitRates()

    def has_room(self) -> bool:
        return len(self._sequences) < self._limits.max_num_seqs

    def submit(self, request: Request) -> None:
        end = min(len(request.prompt) + request.sampling.max_new_tokens, self.context_length)
        guesser = Guesser(request.prompt, self._hit_rates) if self._limits.speculation else None
        self._sequences[request] = sequence = Sequence(request, list(request.prompt), end, Sampler(request), guesser)
        self._scheduler.waiting.append(sequence)

    def cancel(self, request: Request) -> None:
        if sequence := self._sequences.pop(request, None):
            self._scheduler.remove(sequence)

    def step(self) -> list[Event]:
        try:
            spans = self._scheduler.schedule()
            if not spans:
                return []
            rows = iter(self._model.forward(Batch(list(spans.values()))))
            return [
                self._sample(sequence, span, [next(rows) for _ in range(span.logit_rows)])
                for sequence, span in spans.items()
                if span.logit_rows
            ]
        except BaseException:  # Ctrl-C in a chat, after which the engine goes on
            self._scheduler.forget_cache()
            raise

    def score(self, sequences: abc.Sequence[abc.Sequence[int]]) -> list[list[float]]:
        return [self._score(tokens) for tokens in sequences]

    def logits(self, tokens: abc.Sequence[int]) -> abc.Iterator[np.ndarray]:
        """The logits after each token, some rows at a time."""
        self._scheduler.preempt_all()
        pool, chunk = self._scheduler.pool, min(SCORE_CHUNK, self._limits.max_num_batched_tokens)
        blocks = [pool.allocate() for _ in range(blocks_for(len(tokens)))]
        try:
            for start in range(0, len(tokens), chunk):
                part = tokens[start : start + chunk]
                yield self._model.forward(Batch([Span(part, start, blocks, logit_rows=len(part))]))
        finally:
            pool.release(blocks)

    def _score(self, tokens: abc.Sequence[int]) -> list[float]:
        rows = (row for chunk in self.logits(tokens[:-1]) for row in chunk)
        scores = [float(row[token] - log_normalizers(row)) for row, token in zip(rows, tokens[1:], strict=True)]
        if np.isnan(scores).any():
            raise JobError(NOT_FINITE)
        return scores

    def _sample(self, sequence: Sequence, span: Span, rows: list[np.ndarray]) -> Event:
        """Choose a token from the first row, and from each further row whose guess turns out to be that token."""
        settings, before = sequence.request.sampling, len(sequence.tokens)
        guesses = span.tokens[len(span.tokens) - len(rows) + 1 :]
        logprobs: list[float] = []
        finish_reason: FinishReason | None = None
        for row, guess in zip(rows, [*guesses, None], strict=True):
            allowed = row[: self._vocab_limit]
            token = sequence.sampler.choose(allowed.copy() if settings.logprobs else allowed)
            sequence.tokens.append(token)
            if settings.logprobs:
                logprobs.append(float(row[token] - log_normalizers(row)))
            if sequence.guesser:
                sequence.guesser.extend(token)
            if token in settings.stop_ids or len(sequence.tokens) >= sequence.end:
                finish_reason = "stop" if token in settings.stop_ids else "length"
                self.cancel(sequence.request)
            if finish_reason or token != guess:
                break
            self._scheduler.advance(sequence, 1)
        return Event(sequence.request, sequence.tokens[before:], logprobs, finish_reason)
