"""Where text meets a device: requests of token ids go in, events of token ids come out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

FinishReason = Literal["stop", "length", "error"]


@dataclass(frozen=True, slots=True)
class Sampling:
    """How one request chooses its tokens and when it ends. A temperature of 0 is greedy."""

    max_new_tokens: int = 512
    stop_ids: frozenset[int] = frozenset()
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    logprobs: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class Request:
    """One answer to make. The prompt is not empty, is shorter than the context and holds only valid ids."""

    prompt: Sequence[int]
    sampling: Sampling = Sampling()
    seed: int = 0
    """The request's own random stream, as an unsigned 64-bit number."""


@dataclass(frozen=True, slots=True)
class Event:
    """A request's newest tokens. The last event has a finish reason, and includes a closing stop token."""

    request: Request
    token_ids: Sequence[int]
    logprobs: Sequence[float] = ()
    """With `Sampling.logprobs`, the model's log-probability of each token, before penalties and temperature."""
    finish_reason: FinishReason | None = None


class Backend(Protocol):
    """A loaded model on a device."""

    context_length: int
    """The most tokens, prompt and answer together, that one request can hold."""

    def has_room(self) -> bool:
        """Whether more requests would be put to use. Callers with a long queue submit only while there is room."""

    def submit(self, request: Request) -> None:
        """Queue a request, or raise InputError if this device cannot honour it."""

    def cancel(self, request: Request) -> None:
        """Drop a request. One that has already finished is left alone."""

    def step(self) -> list[Event]:
        """Advance the queued requests. While prompts are being read there may be no events."""

    def score(self, sequences: Sequence[Sequence[int]]) -> list[list[float]]:
        """For each sequence, the log-probability of every token after the first."""
