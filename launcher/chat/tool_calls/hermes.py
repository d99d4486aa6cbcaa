"""Hermes, Qwen2.5 and Qwen3: `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`."""

import regex

from launcher.chat.grammar import Grammar, quoted
from launcher.chat.tool_calls.base import (
    Head,
    Parsed,
    Schema,
    ToolCallParser,
    Tools,
    call_from_object,
    expect,
    read_json,
)


class Hermes(ToolCallParser):
    openers = ("<tool_call>",)
    head = regex.compile(r"<tool_call>\s*\{")
    separator = "\n"

    def parse(self, head: Head, tools: Tools) -> Parsed:
        value, end = read_json(head.string, head.end() - 1)
        return [call_from_object(value)], expect(head.string, end, "</tool_call>")

    def call_grammar(self, grammar: Grammar, name: str, schema: Schema) -> str:
        before, after = f'<tool_call>\n{{"name": {quoted(name)}, "arguments": ', "}\n</tool_call>"
        return f"{grammar.literal(before)} {grammar.json(schema)} {grammar.literal(after)}"
