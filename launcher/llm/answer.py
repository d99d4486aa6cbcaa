"""An answer, from its first token to the finished Completion."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field

from launcher.chat.reply import Reply
from launcher.engine.types import Event, FinishReason, Request


@dataclass(frozen=True, slots=True)
class Completion:
    text: str = ""
    reasoning: str | None = None
    """What the model thought before it answered, if it did."""
    token_ids: list[int] = field(default_factory=list)
    """The new tokens, a closing stop token included."""
    finish_reason: FinishReason = "error"
    prompt_tokens: int = 0
    logprobs: list[float] | None = None
    error: str | None = None


class Answer:
    def __init__(self, request: Request, reply: Reply, is_watched: bool) -> None:
        """Unless it `is_watched`, by a reader or for a stop string, an answer is decoded once, at its end."""
        self.request, self._reply, self._is_watched = request, reply, is_watched
        self._token_ids: list[int] = []
        self._logprobs: list[float] = []
        self.pieces: list[tuple[str, str]] = []
        """The reasoning and the text so far."""
        self.completion: Completion | None = None

    def take(self, event: Event) -> None:
        tokens, reason = list(event.token_ids), event.finish_reason
        words = tokens[:-1] if reason == "stop" else tokens
        if self._is_watched:
            # One at a time, so that the answer ends at the same token however many came in this event.
            for count, token in enumerate(words, 1):
                self.pieces.append(self._reply.add(token))
                if self._reply.stopped:
                    tokens, reason = tokens[:count], "stop"
                    break
        self._token_ids += tokens
        self._logprobs.extend(event.logprobs[: len(tokens)])
        if reason:
            self._finish(reason)

    def fail(self, cause: str) -> None:
        self.completion = Completion(prompt_tokens=len(self.request.prompt), error=cause)

    def _finish(self, reason: FinishReason) -> None:
        undecoded = [] if self._is_watched else self._token_ids[:-1] if reason == "stop" else self._token_ids
        self.pieces.append(self._reply.finish(undecoded))
        reasoning, text = map("".join, zip(*self.pieces, strict=True))
        self.completion = Completion(
            text=text,
            reasoning=reasoning or None,
            token_ids=self._token_ids,
            finish_reason="stop" if self._reply.stopped else reason,
            prompt_tokens=len(self.request.prompt),
            logprobs=self._logprobs if self.request.sampling.logprobs else None,
        )


class Stream(Iterator[str]):
    """The pieces of one answer's text. Closing or dropping it cancels the request."""

    def __init__(self, answer: Answer, pieces: Generator[str, None, None]) -> None:
        self._answer, self._pieces = answer, pieces

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        self._pieces.close()

    @property
    def completion(self) -> Completion:
        """The whole answer, once the stream has been read to its end."""
        if self._answer.completion is None:
            raise RuntimeError("the stream has not been read to its end")
        return self._answer.completion
