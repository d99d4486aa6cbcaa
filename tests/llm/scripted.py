"""A backend that says what a test tells it to, and records the calls made to it."""

import time

from launcher.engine.types import Event
from launcher.llm import LLM


class Scripted:
    context_length = 100

    def __init__(self, script, tokens_per_step=1, max_num_seqs=2):
        self.script, self.tokens_per_step, self.max_num_seqs = script, tokens_per_step, max_num_seqs
        self.running, self.submitted, self.calls = {}, [], []
        self.step_limit = float("inf")
        """After this many steps it makes no progress, so that a test can act in the middle of an answer."""

    def submit(self, request):
        self.calls.append(("submit", len(self.submitted)))
        self.submitted.append(request)
        self.running[request] = self.script(request)[: request.sampling.max_new_tokens]

    def cancel(self, request):
        if request in self.running:
            self.calls.append(("cancel", self.submitted.index(request)))
            del self.running[request]

    def step(self):
        assert self.running, "stepped with nothing to do"
        if self.step_limit <= 0:
            time.sleep(0.001)
            return []
        self.step_limit -= 1
        self.calls.append(("step",))
        events = []
        for request, left in list(self.running.items()):
            tokens, self.running[request] = left[: self.tokens_per_step], left[self.tokens_per_step :]
            reason = None
            if not self.running[request]:
                reason = "stop" if tokens and tokens[-1] in request.sampling.stop_ids else "length"
                del self.running[request]
            scores = [(-float(token), []) for token in request.prompt[request.score_from or len(request.prompt) :]]
            events.append(Event(request, tokens, [-1.0] * len(tokens) * request.sampling.logprobs, reason, (), scores))
        return events

    def close(self):
        self.calls.append(("close",))


def saying(folder, answer="Hello world", tokens_per_step=1, context_length=100, **overrides):
    """An LLM that gives `answer`, or what that function makes of the prompt's text, and then ends its turn."""

    def script(request):
        text = answer(tokenizer.decode(request.prompt)) if callable(answer) else answer
        return tokenizer.encode(text + "<|im_end|>")

    backend = Scripted(script, tokens_per_step)
    backend.context_length = context_length
    llm = LLM(folder, backend=backend, **overrides)
    tokenizer = llm.tokenizer
    return llm


def eventually(condition, seconds=30):
    """Wait for something that the engine's thread does."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)
