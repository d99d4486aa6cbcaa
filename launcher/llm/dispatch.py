"""Sharing one backend among the batches and streams that are open at once.

The workers of a tensor-parallel model must all make the same calls, so nothing here depends on time or hash order.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from launcher.engine.types import Backend, Request
from launcher.llm.answer import Answer, Completion

Key = TypeVar("Key")


class Dispatcher:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._running: dict[Request, tuple[Answer, Callable[[Answer], None]]] = {}

    def submit(self, answer: Answer, on_finish: Callable[[Answer], None]) -> None:
        self.backend.submit(answer.request)
        self._running[answer.request] = answer, on_finish

    def cancel(self, answer: Answer) -> None:
        if self._running.pop(answer.request, None):
            self.backend.cancel(answer.request)

    def step(self) -> None:
        """Advance every answer, whoever waits for it. A step that is cut short may lose tokens, so it ends them all."""
        try:
            self._advance()
        except BaseException as error:
            running, self._running = self._running, {}
            for answer, on_finish in running.values():
                answer.fail(f"the model was stopped in the middle of this answer: {error!r}")
                on_finish(answer)
            for request in running:
                self.backend.cancel(request)
            raise

    def _advance(self) -> None:
        for event in self.backend.step():
            if running := self._running.get(event.request):
                answer, on_finish = running
                answer.take(event)
                if answer.completion:
                    if not event.finish_reason:  # it met a stop string, which backends know nothing of
                        self.backend.cancel(event.request)
                    del self._running[event.request]
                    on_finish(answer)


class Batch(Generic[Key]):
    """One caller's answers, in groups that are handed back whole."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._groups: dict[Answer, tuple[Key, list[Answer]]] = {}
        self._finished: deque[tuple[Key, list[Completion]]] = deque()

    def submit(self, key: Key, samples: list[Answer]) -> None:
        # Samples differ only in their seeds, so a backend that refuses any refuses the first.
        for answer in samples:
            self._dispatcher.submit(answer, self._finish)
            self._groups[answer] = key, samples

    def results(self, until_room: bool = False) -> Iterator[tuple[Key, list[Completion]]]:
        """Groups as they finish, until all have, or until the backend has room for more."""
        while True:
            while self._finished:
                yield self._finished.popleft()
            if not self._groups or (until_room and self._dispatcher.backend.has_room()):
                return
            self._dispatcher.step()

    def close(self) -> None:
        for answer in self._groups:
            self._dispatcher.cancel(answer)

    def _finish(self, answer: Answer) -> None:
        key, samples = self._groups.pop(answer)
        completions = [sample.completion for sample in samples if sample.completion]
        if len(completions) == len(samples):
            self._finished.append((key, completions))
