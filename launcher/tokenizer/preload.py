"""Loading fastokens, which takes a second, on another core while the tokenizer itself loads."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import orjson

from launcher.errors import InputError
from launcher.files import read_text
from launcher.tokenizer.load import is_from_data
from launcher.vocab.accelerator import preloaded
from launcher.vocab.settings import FLAGS

MODEL_START = re.compile(r'"model":\s*\{\s*"type":\s*"BPE",\s*"dropout":\s*null')


def load_alongside(folder: Path, build: Callable[[], Any]) -> None:
    """While `build` loads the folder's tokenizer, load tokenizer.json into fastokens for `accelerator_for`.

    The result is dropped if the tokenizer turns out to differ from that file. No thread is left running.
    """
    import fastokens

    path = folder / "tokenizer.json"
    try:
        text = read_text(path)
        if not (model := MODEL_START.search(text)):
            return
        # The model comes last, so all the rest can be had without parsing the vocabulary.
        described = orjson.loads(text[: model.start()] + '"model": null}')
    except (InputError, orjson.JSONDecodeError):  # if it matters, loading the tokenizer will say so
        return
    with ThreadPoolExecutor(1) as pool:
        accelerator = pool.submit(fastokens.Tokenizer.from_json_str, text)
        tokenizer = build()
    if not accelerator.exception() and is_from_data(tokenizer) and _steps(tokenizer).items() <= described.items():
        preloaded[tokenizer] = accelerator.result()


def _steps(tokenizer: Any) -> dict[str, Any]:
    """Everything besides the model that affects the ids, in the form that tokenizer.json has."""
    backend = tokenizer.backend_tokenizer
    steps = {name: getattr(backend, name) for name in ("normalizer", "pre_tokenizer")}
    added = [
        {"id": number, "content": token.content, **{flag: getattr(token, flag) for flag in FLAGS}}
        for number, token in sorted(backend.get_added_tokens_decoder().items())
    ]
    serialized = {name: None if step is None else orjson.loads(step.__getstate__()) for name, step in steps.items()}
    return serialized | {"added_tokens": added}
