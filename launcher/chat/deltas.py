"""The pieces in which a reply is streamed."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class TextDelta:
    text: str


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """One whole tool call. It is sent only once it has parsed, since a call that does not parse stays in the text."""

    index: int
    id: str
    name: str
    arguments: str
    """A JSON object, as text."""

    def as_openai(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


Delta = TextDelta | ReasoningDelta | ToolCallDelta
