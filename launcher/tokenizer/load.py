"""Which way a tokenizer is loaded."""

import logging
from pathlib import Path
from typing import Any

from launcher.checkpoint.folder import find_folder, model_folder
from launcher.config import Config
from launcher.tokenizer.definition import read_definition

log = logging.getLogger(__name__)


def build_tokenizer(
    source: Config | str | Path,
    *,
    trust_remote_code: bool | None = None,
    padding_side: str | None = None,
    use_fast: bool | None = None,
) -> Any:
    from launcher.tokenizer.fast import fast_tokenizer

    folder = model_folder(source) if isinstance(source, Config) else find_folder(source)
    tokenizer = fast_tokenizer(read_definition(folder))
    tokenizer.padding_side = padding_side or (source.padding_side if isinstance(source, Config) else "left")
    return tokenizer
