"""Keeping a control token that someone typed as ordinary text.

Such a token is spelt in lone surrogates, which no valid text holds. In that form it passes through a chat template
unrecognised, and the Encoder spells it back and encodes it as any other characters.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

MARK = "\ud800"
_FIRST_BYTE = 0xDC00
_DISGUISED = re.compile(f"{MARK}([\udc00-\udcff]+)")


class Phrases:
    """A set of strings to look for in much text."""

    def __init__(self, phrases: Iterable[str]) -> None:
        longest_first = sorted(set(filter(None, phrases)), key=lambda phrase: (-len(phrase), phrase))
        self.pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        # Python's re skips quickly to a pattern's literal start, but crawls when the choices start differently.
        by_start = defaultdict(list)
        for phrase in longest_first:
            by_start[phrase[0]].append(re.escape(phrase))
        self._searches = [(start, re.compile("|".join(group)).search) for start, group in by_start.items()]

    def occur_in(self, text: str) -> bool:
        for start, search in self._searches:  # noqa: SIM110 - any() costs more than the search
            if start in text and search(text):
                return True
        return False

    def disguise_in(self, value: Any) -> Any:
        """In a text, or in every text of a JSON value."""
        if isinstance(value, str):
            return self.pattern.sub(_disguise, value) if self.occur_in(value) else value
        if isinstance(value, dict):
            return {self.disguise_in(key): self.disguise_in(item) for key, item in value.items()}
        return list(map(self.disguise_in, value)) if isinstance(value, list | tuple) else value


def reveal(text: str) -> str:
    return _DISGUISED.sub(lambda found: bytes(ord(unit) - _FIRST_BYTE for unit in found[1]).decode(), text)


def _disguise(found: re.Match[str]) -> str:
    return MARK + "".join(chr(_FIRST_BYTE + byte) for byte in found[0].encode())
