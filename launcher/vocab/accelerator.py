"""fastokens, which encodes faster than the tokenizer that it is made from."""

from typing import Any
from weakref import WeakKeyDictionary

preloaded: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def accelerator_for(tokenizer: Any) -> Any:
    """A fastokens tokenizer with the same vocabulary and steps as a fast tokenizer."""
    import fastokens

    if (accelerator := preloaded.pop(tokenizer, None)) is not None:
        return accelerator
    return fastokens.Tokenizer.from_json_str(tokenizer.backend_tokenizer.to_str())
