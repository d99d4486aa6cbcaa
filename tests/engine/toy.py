"""A model whose next token is a plain function of the text, which it can only see through its cache blocks."""

import numpy as np
import pytest

from launcher.engine.blocks import BLOCK_SIZE
from launcher.engine.types import Request, Sampling

VOCABULARY = 16


def repeat_or_scramble(text):
    """Mostly copies what came five tokens ago, so that drafts are often right and sometimes wrong."""
    return text[-5] if len(text) >= 5 and len(text) % 11 else sum(text) % VOCABULARY


class ToyModel:
    free_rows = 24

    def __init__(self, rule=repeat_or_scramble, table=None, block_size=BLOCK_SIZE):
        """`rule` picks a row of `table` as the logits. By default that row favours the token of its own number."""
        self.rule, self.table = rule, np.eye(VOCABULARY, dtype=np.float32) if table is None else table
        self.cache, self.block_size = {}, block_size
        self.passes = []

    @property
    def rows(self):
        return sum(len(batch.tokens) for batch in self.passes)

    def forward(self, batch):
        self.passes.append(batch)
        for span in batch.spans:
            for position, token in enumerate(span.tokens, span.start):
                self.cache[span.block_table[position // self.block_size], position % self.block_size] = token
        choices = []
        for span in batch.spans:
            end = span.start + len(span.tokens)
            text = [
                self.cache[span.block_table[position // self.block_size], position % self.block_size]
                for position in range(end)
            ]
            choices += [self.rule(text[: length + 1]) for length in range(end - span.logit_rows, end)]
        return self.table[choices]


def events(backend, requests):
    """Each request's events, from any backend."""
    found = {request: [] for request in requests}
    for request in requests:
        backend.submit(request)
    while not all(own and own[-1].finish_reason for own in found.values()):
        for event in backend.step():
            found[event.request].append(event)
    return list(found.values())


def run(backend, requests):
    """Each request's tokens, log-probabilities and finish reason."""
    return [
        (
            [t for event in own for t in event.token_ids],
            [p for event in own for p in event.logprobs],
            own[-1].finish_reason,
        )
        for own in events(backend, requests)
    ]


def score(backend, texts):
    """For each list of ids, the log-probability of every token after the first; or the error of its request."""
    requests = [Request(ids, Sampling(max_new_tokens=0), score_from=1) for ids in texts]
    return [event.error or [logprob for logprob, _ in event.prompt_logprobs] for (event,) in events(backend, requests)]


def all_logprobs(backend, ids, vocabulary):
    """[len(ids), vocabulary]: the log-probability of every token after each of `ids`."""
    request = Request([*ids, 0], Sampling(max_new_tokens=0, top_logprobs=vocabulary), score_from=1)
    [[event]] = events(backend, [request])
    return np.array([[logprob for _, logprob in sorted(top)] for _, top in event.prompt_logprobs], np.float32)


def interrupt_first_pass(engine, request):
    """Press Ctrl-C during the request's first forward pass, then cancel it."""

    def interrupt(batch):
        raise KeyboardInterrupt

    engine.model.forward = interrupt
    engine.submit(request)
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    engine.cancel(request)
    del engine.model.forward
