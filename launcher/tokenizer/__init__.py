"""A model's tokenizer as a transformers object."""

from launcher.tokenizer.load import build_tokenizer

__all__ = ["build_tokenizer"]
