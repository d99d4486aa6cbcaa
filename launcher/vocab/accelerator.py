"""fastokens, which encodes faster than the tokenizer that it is made from."""

from typing import Any
from weakref import WeakKeyDictionary

preloaded: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def accelerator_for(tokenizer: Any) -> Any:
    """The fastokens twin of a fast tokenizer."""
    import fastokens

    if (twin := preloaded.pop(tokenizer, None)) is not None:
        return twin
    return fastokens.Tokenizer.from_json_str(tokenizer.backend_tokenizer.to_str())
