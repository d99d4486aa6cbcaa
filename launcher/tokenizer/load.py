"""Choosing the way to load a tokenizer: from its data files, from its Python code, or through MindFormers."""

import logging
from pathlib import Path
from typing import Any

from launcher.checkpoint.folder import find_folder, model_folder
from launcher.config import Config
from launcher.errors import InputError
from launcher.tokenizer.custom import find_custom_code
from launcher.tokenizer.legacy import legacy_tokenizer
from launcher.tokenizer.slow import slow_tokenizer
from launcher.vocab.definition import Definition, read_definition

log = logging.getLogger(__name__)


def build_tokenizer(
    source: Config | str | Path,
    *,
    trust_remote_code: bool | None = None,
    padding_side: str | None = None,
    use_fast: bool | None = None,
) -> Any:
    """A transformers tokenizer for a config, a model folder or a hub id. The keywords overrule the config's keys."""
    if padding_side not in (None, "left", "right"):
        raise InputError(f"expected left or right, not {padding_side!r}", "padding_side")
    for key, value in (("trust_remote_code", trust_remote_code), ("use_fast", use_fast)):
        if not isinstance(value, bool | None):  # the text "False" is true
            raise InputError(f"expected True or False, not {value!r}", key)

    if not isinstance(source, Config):
        tokenizer, way = load_folder(find_folder(source), bool(trust_remote_code), use_fast is not False)
    elif source.use_legacy:
        tokenizer = legacy_tokenizer(source)
        way = f"MindFormers' {type(tokenizer).__name__}, from processor.tokenizer"
    else:
        trusted = source.trust_remote_code if trust_remote_code is None else trust_remote_code
        tokenizer, way = load_folder(model_folder(source), trusted, source.use_fast if use_fast is None else use_fast)
        tokenizer.allowed_special_tokens = source.allowed_special_tokens
    tokenizer.padding_side = padding_side or _padding_side(source)
    log.info("Tokenizer: %s", way)
    return tokenizer


def load_folder(folder: Path, trust_remote_code: bool = False, use_fast: bool = True) -> tuple[Any, str]:
    """The tokenizer, and the way in which it was loaded."""
    code = find_custom_code(folder, use_fast)
    if code is None:
        return _from_data(read_definition(folder), use_fast)
    failure = None
    if trust_remote_code and not code.is_missing:
        try:
            tokenizer = code.run()
        except Exception as error:  # other people's code, often written for another version of transformers
            failure = f"{type(error).__name__}: {' '.join(str(error).split())}"
        else:
            if tokenizer.pad_token is None:
                tokenizer.pad_token = tokenizer.eos_token
            return tokenizer, f"{code.class_name}, run from {code.path.name} (trust_remote_code)"
    tokenizer, way = _from_data(code.stand_in(failure), use_fast)
    reason = "is missing" if code.is_missing else f"failed ({failure})" if failure else "was not run"
    return tokenizer, f"{way}; {code.path.name} {reason}, and the data files give the same ids"


def is_from_data(tokenizer: Any) -> bool:
    """Whether it is the fast tokenizer that data files define, and not a class with behaviour of its own."""
    from launcher.tokenizer.fast import PreTrainedTokenizerFast

    return type(tokenizer) is PreTrainedTokenizerFast


def _from_data(definition: Definition, use_fast: bool) -> tuple[Any, str]:
    vocabulary = definition.vocabulary
    way = f"{vocabulary.family.name + ' vocabulary, ' if vocabulary.family else ''}from {vocabulary.path.name}"
    if vocabulary.is_bare:
        way += f" ({vocabulary.format})"
    if not use_fast:
        if (slow := slow_tokenizer(definition)) is not None:
            return slow, f"{way}, as transformers' pure Python {type(slow).__name__}"
        log.warning("use_fast is False, but no pure Python tokenizer gives this model's ids, so the fast one is used")
    from launcher.tokenizer.fast import fast_tokenizer  # imports transformers, which a bad folder need not wait for

    return fast_tokenizer(definition), way


def _padding_side(source: Config | str | Path) -> str:
    if not isinstance(source, Config):
        return "left"
    if not source.mode.generates:
        return "right"
    if source.use_legacy and "padding_side" not in source.model_fields_set:
        return (source.tokenizer_settings or {}).get("padding_side", source.padding_side)
    return source.padding_side
