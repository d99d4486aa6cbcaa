"""Builds grammars in llguidance's Lark syntax, in which an added token must be named by its id."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from launcher.chat.reasoning import ReasoningMarkers, ReasoningState
from launcher.errors import InputError
from launcher.vocab.literal import Phrases

ANY_TEXT = "/(?s:.*)/"
JSON_STYLE = {
    # As templates write JSON. Free white space would let a model pad its answer without end.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # With \u, a property's name could be spelt another way, and its value would escape the schema.
    "json_allowed_escapes": 'nrbtf\\"',
}


class Grammar:
    """Collects rules. Each method returns an expression that can be used in another."""

    def __init__(self, token_ids: Mapping[str, int], tokens: Phrases) -> None:
        self._token_ids, self._tokens = token_ids, tokens
        self._rules: list[str] = []

    def text(self, start: str) -> str:
        """The whole grammar, which matches the expression `start`."""
        return "\n".join([f"start: {start}", *self._rules]) + "\n"

    def rule(self, expression: str) -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}: {expression}")
        return name

    def literal(self, text: str) -> str:
        """Exactly this text, with the added tokens in it as tokens."""
        parts = filter(None, self._tokens.pattern.split(text))
        return " ".join(f"<[{self._token_ids[part]}]>" if part in self._token_ids else quoted(part) for part in parts)

    def optional(self, text: str) -> str:
        return f"({self.literal(text)})?" if text else ""

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule(json_rule(schema))

    def text_until(self, closing: str, *conditions: str) -> str:
        """Text that matches all the conditions and does not hold the closing marker, and then `closing`."""
        marker = regex_literal(closing.strip())
        body = " & ".join([*(conditions or [ANY_TEXT]), f"~/(?s:.*){marker}(?s:.*)/"])
        # The lexer does not backtrack, so the plain text that follows has to be part of the same terminal.
        plain = self._tokens.pattern.split(closing)[0]
        name = f"TEXT_{len(self._rules)}"
        self._rules.append(f"{name}: ({body}) {quoted(plain) if plain else ''}")
        return f"{name} {self.literal(closing[len(plain) :])}"

    def text_without(self, markers: Sequence[str], starts: Iterable[str]) -> str:
        """Text, which may be empty, that holds none of the markers and begins with none of the regexes `starts`."""
        # The lexer does not backtrack. A marker that is not a token can follow only if a terminal ends where it starts.
        initials = regex_literal("".join(sorted({marker[0] for marker in markers})))
        first, later = f"TEXT_{len(self._rules)}", f"TEXT_{len(self._rules) + 1}"
        self._rules += [
            " & ".join([f"{first}: /[^{initials}]+/", *(rf"~/\s*{start}(?s:.*)/" for start in starts)]),
            f"{later}: /[{initials}][^{initials}]*/ & ~/({'|'.join(map(regex_literal, markers))})(?s:.*)/",
        ]
        return f"{first}? {later}*"

    def reasoning(self, markers: ReasoningMarkers, state: ReasoningState) -> str:
        """Whatever reasoning the prompt allows before the answer."""
        if state == "closed":
            return ""
        rest = f"{self.text_until(markers.end)} {self.optional(markers.closing.partition(markers.end)[2])}"
        if state == "open":
            return rest
        return f"({self.literal(markers.opening.rstrip())} {rest})?"


def json_rule(schema: Mapping[str, Any]) -> str:
    """An expression for JSON that fits the schema."""
    if "x-guidance" in schema:  # it could tell llguidance to ignore what it cannot enforce
        raise InputError("x-guidance is not part of JSON Schema", fix="take it out of the schema")
    try:
        return f"%json {json.dumps({**schema, 'x-guidance': JSON_STYLE}, allow_nan=False)}"
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the schema is not valid JSON: {error}") from None


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def regex_literal(text: str) -> str:
    return re.sub(r"[\x00-/:-@\[-`{-\x7f]", lambda found: f"\\x{ord(found[0]):02x}", text)
