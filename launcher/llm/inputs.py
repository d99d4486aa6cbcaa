"""Checking that what goes into a model fits it: the tokenizer, and each prompt."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from launcher.chat.conversation import Conversation, from_messages, from_row
from launcher.checkpoint.folder import model_folder
from launcher.config import Config
from launcher.errors import InputError
from launcher.vocab.encoder import Encoder
from launcher.vocab.settings import embedding_rows, is_rounded_up

MAX_TOKEN_CHARACTERS = 256


def folder_if_any(config: Config) -> Path | None:
    """The model's folder. A legacy config may have none, since it describes the model and the tokenizer itself."""
    is_named = config.pretrained_model_dir or Path(config.load_checkpoint, "config.json").exists()
    return model_folder(config) if is_named or not config.use_legacy else None


def vocabulary_size(encoder: Encoder, folder: Path | None) -> int:
    """One past the tokenizer's last id, provided that the tokenizer can be this model's."""
    size, rows = encoder.size, embedding_rows(folder) if folder else None
    if rows is not None and not is_rounded_up(rows, size):
        raise InputError(
            f"the tokenizer does not fit the model: it has {size:,} tokens, and the embedding has {rows:,} rows",
            folder,
            "use the tokenizer that the model was trained with; `mindlaunch tokenizer add` grows the two together",
        )
    return size


def as_batch(prompts: Any) -> list[Any]:
    """A list of prompts, given one prompt or several."""
    if isinstance(prompts, str | bytes | Mapping | Conversation) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts)
    is_turn = items and isinstance(items[0], Mapping) and ("role" in items[0] or "from" in items[0])
    return [items] if is_turn or (items and isinstance(items[0], int | np.integer)) else items


def read_prompt(prompt: Any, context_length: int) -> str | Conversation | list[Any]:
    """Text, a conversation or ids. Text that cannot possibly fit is refused before time is spent on it."""
    if isinstance(prompt, np.ndarray):
        prompt = prompt.tolist()
    if isinstance(prompt, Mapping):
        prompt = from_row(prompt).without_answer()
    elif isinstance(prompt, list | tuple) and not isinstance(prompt, Conversation):
        if not (prompt and isinstance(prompt[0], Mapping)):
            return list(prompt)
        prompt = from_messages(prompt)
    if not isinstance(prompt, str | Conversation):
        raise InputError(f"a prompt is text, messages or token ids, not {reprlib.repr(prompt)}")
    characters = len(prompt) if isinstance(prompt, str) else sum(len(message.content) for message in prompt.messages)
    if characters > MAX_TOKEN_CHARACTERS * context_length:
        raise too_long(f"{characters:,} characters", context_length)
    return prompt


def checked_ids(ids: Sequence[Any], vocabulary: int) -> list[int]:
    for number in ids:
        if isinstance(number, bool) or not isinstance(number, int | np.integer) or not 0 <= number < vocabulary:
            known = f"this tokenizer's go from 0 to {vocabulary - 1:,}"
            raise InputError(f"{reprlib.repr(number)} is not a token id: {known}")
    return list(map(int, ids))


def too_long(size: str, context_length: int) -> InputError:
    cause = f"the prompt is too long: it has {size}, and the model's context holds {context_length:,} tokens in all"
    return InputError(cause, fix="shorten it, raise model.model_config.seq_length if it is set, or use another model")
