"""A backend that says what a test tells it to, and notes every call made to it."""

from launcher.engine.types import Event
from launcher.llm import LLM


class Scripted:
    context_length = 100

    def __init__(self, script, tokens_per_step=1, room=2):
        self.script, self.tokens_per_step, self.room = script, tokens_per_step, room
        self.running, self.submitted, self.calls = {}, [], []

    def has_room(self):
        return len(self.running) < self.room

    def submit(self, request):
        self.calls.append(("submit", len(self.submitted)))
        self.submitted.append(request)
        self.running[request] = self.script(request)[: request.sampling.max_new_tokens]

    def cancel(self, request):
        self.calls.append(("cancel", self.submitted.index(request)))
        self.running.pop(request, None)

    def step(self):
        assert self.running, "stepped with nothing to do"
        self.calls.append(("step",))
        events = []
        for request, left in list(self.running.items()):
            tokens, self.running[request] = left[: self.tokens_per_step], left[self.tokens_per_step :]
            reason = None
            if not self.running[request]:
                reason = "stop" if tokens[-1] in request.sampling.stop_ids else "length"
                del self.running[request]
            events.append(Event(request, tokens, [-1.0] * len(tokens) * request.sampling.logprobs, reason))
        return events

    def score(self, sequences):
        return [[-float(token) for token in ids[1:]] for ids in sequences]


def saying(folder, answer="Hello world", tokens_per_step=1, **overrides):
    """An LLM that gives `answer`, or what that function makes of the prompt's text, and then ends its turn."""

    def script(request):
        text = answer(llm.tokenizer.decode(request.prompt)) if callable(answer) else answer
        return llm.tokenizer.encode(text + "<|im_end|>")

    llm = LLM(folder, backend=Scripted(script, tokens_per_step), **overrides)
    return llm
