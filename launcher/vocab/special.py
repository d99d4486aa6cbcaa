"""The ids that end an answer."""

from pathlib import Path
from typing import Any

from launcher.errors import InputError
from launcher.vocab.families import FAMILIES, recognise
from launcher.vocab.formats import COPY_TOKENIZER
from launcher.vocab.settings import declared_ids


def stop_ids(folder: Path | None, tokenizer: Any) -> frozenset[int]:
    """Every id that a config file, the tokenizer or its family says ends a turn: one file seldom lists them all."""
    ids = {number for listed in declared_ids(folder, "eos_token_id").values() for number in listed} if folder else set()
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        family = recognise(backend)
    else:
        family = next((family for family in FAMILIES if family.vendor_class == type(tokenizer).__name__), None)
    if family:
        ids.update(number for number, token in tokenizer.added_tokens_decoder.items() if str(token) in family.turn_ends)
    size = len(tokenizer)
    stops = frozenset(number for number in (*ids, tokenizer.eos_token_id) if number is not None and number < size)
    if not stops:
        raise InputError(
            "no file names an end token that is in the vocabulary, so no answer would end", folder, COPY_TOKENIZER
        )
    return stops
