"""Prompts in, answers out, on whichever device runs the model."""

from launcher.chat.deltas import Delta, ReasoningDelta, TextDelta, ToolCallDelta
from launcher.llm.answer import Completion
from launcher.llm.handles import Generation, Stream
from launcher.llm.inputs import Prompt
from launcher.llm.model import LLM, Query

__all__ = [
    "LLM",
    "Completion",
    "Delta",
    "Generation",
    "Prompt",
    "Query",
    "ReasoningDelta",
    "Stream",
    "TextDelta",
    "ToolCallDelta",
]
