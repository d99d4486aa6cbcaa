"""Text to ids and back: loading a model's tokenizer, rendering chats, and tools that check, edit and export."""

from launcher.tokenizer.load import build_tokenizer

__all__ = ["build_tokenizer"]
