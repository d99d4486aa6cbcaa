"""Text to ids and back: loading a model's tokenizer, rendering chats, and tools that check, edit and export."""

import os

from launcher.tokenizer.load import build_tokenizer

# MindSpore needs this and sets it, but too late if a SentencePiece file has been read: protobuf looks only once.
os.environ.setdefault("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", "python")

__all__ = ["build_tokenizer"]
