"""Importing transformers without its notice that PyTorch is missing, which our users do not need."""

import logging
from types import ModuleType


def import_transformers() -> ModuleType:
    logger = logging.getLogger("transformers")
    logger.addFilter(_is_wanted)
    import transformers

    return transformers


def _is_wanted(record: logging.LogRecord) -> bool:
    return "Models won't be available" not in str(record.msg)
