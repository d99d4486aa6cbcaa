"""Prompts in, answers out, on whichever device runs the model."""

from launcher.llm.answer import Completion, Stream
from launcher.llm.model import LLM, Prompt, Query

__all__ = ["LLM", "Completion", "Prompt", "Query", "Stream"]
