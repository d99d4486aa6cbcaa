"""What an unquoted word means. That depends on its key: `007` is a number as a seed and text as a folder."""

import re
from typing import Any

WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
NULLS = {"", "~", "null", "none"}
INTEGER = re.compile(r"[-+]?[0-9](_?[0-9]){0,30}")
FLOAT = re.compile(r"[-+]?([0-9]{1,30}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")


class Unquoted(str):
    """Text from a file or the command line that has not been given a type yet."""


def guess(text: str) -> Any:
    """The value of unquoted text under a key of no known type. Unlike in YAML 1.1, 1e-5 is a number and 1:30 is not."""
    word = text.lower()
    if word in NULLS:
        return None
    if INTEGER.fullmatch(text):
        return int(text)
    return float(text) if FLOAT.fullmatch(text) else WORDS.get(word, str(text))
