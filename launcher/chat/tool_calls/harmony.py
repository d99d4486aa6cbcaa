"""gpt-oss: a message addressed `to=functions.f`, before or after its channel, whose body is the arguments."""

import regex

from launcher.chat.grammar import Grammar, one_of
from launcher.chat.tool_calls.base import Head, Parsed, Schema, ToolCallParser, Tools, make_call, read_json


class Harmony(ToolCallParser):
    openers = ("<|channel|>commentary to=",)
    may_open_answer = True
    head = regex.compile(
        r"(?:<\|channel\|>commentary )?to=functions\.([^\s<]+)"
        r"(?:<\|channel\|>commentary)? ?(?:<\|constrain\|>)?(?:json)?<\|message\|>"
    )
    separator = None

    def parse(self, head: Head, tools: Tools) -> Parsed:
        arguments, end = read_json(head.string, head.end())
        return [make_call(head[1], arguments)], end

    def unmarked_starts(self, tools: Tools) -> list[str]:
        return [r"to=functions\."]

    def call_grammar(self, grammar: Grammar, name: str, schema: Schema) -> str:
        heads = (
            f" to=functions.{name}<|channel|>commentary json<|message|>",
            f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
        )
        return f"{one_of(map(grammar.literal, heads))} {grammar.json(schema)}"
