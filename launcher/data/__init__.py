"""Data files become records, records become samples of tokens, and samples become training rows."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launcher.data.online import build_dataset, build_samples

__all__ = ["build_dataset", "build_samples"]


def __getattr__(name: str) -> Any:
    """Imported on first use, since reading a file of prompts needs neither."""
    if name not in __all__:
        raise AttributeError(f"module 'launcher.data' has no attribute {name!r}")
    return getattr(import_module("launcher.data.online"), name)
