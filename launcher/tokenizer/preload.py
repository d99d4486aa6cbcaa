"""Loading fastokens, which takes a second, on another core while the tokenizer itself loads."""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson

from launcher.errors import InputError
from launcher.files import read_bytes
from launcher.tokenizer.minimal import MinimalTokenizer
from launcher.vocab.accelerator import preloaded
from launcher.vocab.formats import with_joined_merges
from launcher.vocab.settings import FLAGS

MODEL_START = re.compile(rb'"model":\s*\{\s*"type":\s*"BPE",\s*"dropout":\s*null')


@contextmanager
def preloading(folder: Path, loaded: Callable[[], Any]) -> Iterator[None]:
    """While the block loads the folder's tokenizer, load tokenizer.json into fastokens for `accelerator_for`.

    The result is dropped if `loaded()` then differs from that file. No thread is left running.
    """
    import fastokens

    path = folder / "tokenizer.json"
    if not (described := _without_model(path)):
        yield
        return
    with ThreadPoolExecutor(1) as pool:
        accelerator = pool.submit(
            lambda: fastokens.Tokenizer.from_json_str(with_joined_merges(read_bytes(path)).decode())
        )
        yield
    tokenizer = loaded()
    is_same = isinstance(tokenizer, MinimalTokenizer) and _steps(tokenizer).items() <= described.items()
    if is_same and not accelerator.exception():
        preloaded[tokenizer] = accelerator.result()


def _without_model(path: Path) -> dict[str, Any] | None:
    """The model comes last, so all the rest can be had without parsing the vocabulary. None unless it is plain BPE."""
    try:
        content = read_bytes(path)
        model = MODEL_START.search(content)
        return orjson.loads(content[: model.start()] + b'"model": null}') if model else None
    except (InputError, orjson.JSONDecodeError):  # if it matters, loading the tokenizer will say so
        return None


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
