"""A model whose next token is a plain function of the text, which it can only see through its cache blocks."""

import numpy as np

from launcher.engine.blocks import BLOCK_SIZE

VOCABULARY = 16


def repeat_or_scramble(text):
    """Mostly copies what came five tokens ago, so that guesses are often right and sometimes wrong."""
    return text[-5] if len(text) >= 5 and len(text) % 11 else sum(text) % VOCABULARY


class ToyModel:
    free_rows = 24

    def __init__(self, rule=repeat_or_scramble):
        self.rule = rule
        self.cache = {}
        self.passes = []

    @property
    def rows(self):
        return sum(len(batch.tokens) for batch in self.passes)

    def forward(self, batch):
        self.passes.append(batch)
        for span in batch.spans:
            for position, token in enumerate(span.tokens, span.start):
                self.cache[span.block_table[position // BLOCK_SIZE], position % BLOCK_SIZE] = token
        choices = []
        for span in batch.spans:
            end = span.start + len(span.tokens)
            text = [
                self.cache[span.block_table[position // BLOCK_SIZE], position % BLOCK_SIZE] for position in range(end)
            ]
            choices += [self.rule(text[: length + 1]) for length in range(end - span.logit_rows, end)]
        return np.eye(VOCABULARY, dtype=np.float32)[choices]


def run(engine, requests):
    """Each request's tokens, log-probabilities and finish reason."""
    tokens, logprobs, reasons = {request: [] for request in requests}, {request: [] for request in requests}, {}
    for request in requests:
        engine.submit(request)
    while len(reasons) < len(requests):
        for event in engine.step():
            tokens[event.request] += event.token_ids
            logprobs[event.request] += event.logprobs
            if event.finish_reason:
                reasons[event.request] = event.finish_reason
    return [(tokens[request], logprobs[request], reasons[request]) for request in requests]
