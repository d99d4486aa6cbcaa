"""Mistral's three ways to write calls, all of which start with `[TOOL_CALLS]`."""

import regex

from launcher.chat.grammar import Grammar, quoted
from launcher.chat.tool_calls.base import (
    Head,
    Parsed,
    Schema,
    ToolCallParser,
    Tools,
    call_from_object,
    make_call,
    read_json,
)

CALL_ID = "/[A-Za-z0-9]{9}/"


class Mistral(ToolCallParser):
    """`[TOOL_CALLS]f[ARGS]{...}`"""

    openers = ("[TOOL_CALLS]",)
    head = regex.compile(r"\[TOOL_CALLS\](?P<name>[^\[\n]+)\[ARGS\]")

    def parse(self, head: Head, tools: Tools) -> Parsed:
        arguments, end = read_json(head.string, head.end())
        return [make_call(head["name"].strip(), arguments, head.groupdict().get("id"))], end

    def call_grammar(self, grammar: Grammar, name: str, schema: Schema) -> str:
        return f"{grammar.literal(f'[TOOL_CALLS]{name}[ARGS]')} {grammar.json(schema)}"


class MistralWithIds(Mistral):
    """`[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{...}`. Models often leave the id out."""

    head = regex.compile(r"\[TOOL_CALLS\](?P<name>[^\[\n]+)(?:\[CALL_ID\]\s*(?P<id>[^\[\s]*))?\[ARGS\]")

    def call_grammar(self, grammar: Grammar, name: str, schema: Schema) -> str:
        call_id = f"({grammar.literal('[CALL_ID]')} {CALL_ID})?"
        return f"{grammar.literal(f'[TOOL_CALLS]{name}')} {call_id} {grammar.literal('[ARGS]')} {grammar.json(schema)}"


class MistralList(ToolCallParser):
    """`[TOOL_CALLS][{"name": "f", "arguments": {...}, "id": "a1b2c3d4e"}, ...]`, in Mistral 7B and Nemo."""

    openers = ("[TOOL_CALLS]",)
    head = regex.compile(r"\[TOOL_CALLS\]\s*(\[)\s*\{")
    separator = ", "

    def parse(self, head: Head, tools: Tools) -> Parsed:
        values, end = read_json(head.string, head.start(1))
        return list(map(call_from_object, values)), end

    def call_grammar(self, grammar: Grammar, name: str, schema: Schema) -> str:
        before, before_id, quote = map(quoted, (f'{{"name": {quoted(name)}, "arguments": ', ', "id": "', '"'))
        return f'{before} {grammar.json(schema)} ({before_id} {CALL_ID} {quote})? "}}"'

    def calls_grammar(self, grammar: Grammar, tools: Tools, parallel: bool) -> str:
        return f'{grammar.literal("[TOOL_CALLS]")} " "? "[" {super().calls_grammar(grammar, tools, parallel)} "]"'
