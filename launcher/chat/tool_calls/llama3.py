"""Llama 3: an answer that is `{"name": "f", "parameters": {...}}`, sometimes after `<|python_tag|>`."""

import regex

from launcher.chat.grammar import Grammar, quoted
from launcher.chat.tool_calls.base import Head, Parsed, Schema, ToolCallParser, Tools, call_from_object, read_json


class Llama3(ToolCallParser):
    openers = ("<|python_tag|>",)
    may_open_answer = True
    head = regex.compile(r'(?:<\|python_tag\|>\s*)?(\{)\s*"(?:name|type)"')
    trailer = ";"
    separator = None

    def parse(self, head: Head, tools: Tools) -> Parsed:
        value, end = read_json(head.string, head.start(1))
        call = call_from_object(value)
        if call.name not in tools:  # with no marker, only the name tells a call from an answer in JSON
            raise ValueError("not one of the tools")
        return [call], end

    def unmarked_starts(self, tools: Tools) -> list[str]:
        return [r'\{\s*"(name|type)"']

    def call_grammar(self, grammar: Grammar, name: str, schema: Schema) -> str:
        before = f'{{"name": {quoted(name)}, "parameters": '
        return f'{quoted(before)} {grammar.json(schema)} "}}"'
