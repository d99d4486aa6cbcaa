"""Qwen3-Coder and Qwen3.5: `<tool_call><function=f><parameter=key>value</parameter></function></tool_call>`."""

import re

import regex

from launcher.chat.grammar import Grammar
from launcher.chat.tool_calls.base import Head, Parsed, Schema, ToolCallParser, Tools, expect, make_call
from launcher.chat.tool_calls.tagged import arguments_grammar, read_arguments

ARGUMENT = re.compile(r"\s*<parameter=([^>\n]*)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.DOTALL)


class QwenXml(ToolCallParser):
    openers = ("<tool_call>",)
    head = regex.compile(r"<tool_call>\s*<function=([^>\n]+)>")
    separator = "\n"

    def parse(self, head: Head, tools: Tools) -> Parsed:
        arguments, end = read_arguments(ARGUMENT, head.string, head.end(), tools.get(head[1], {}))
        return [make_call(head[1], arguments)], expect(head.string, end, "</function>", "</tool_call>")

    def call_grammar(self, grammar: Grammar, name: str, schema: Schema) -> str:
        before, after = f"<tool_call>\n<function={name}>\n", "</function>\n</tool_call>"
        arguments = arguments_grammar(
            grammar, name, schema, lambda key: grammar.literal(f"<parameter={key}>\n"), "\n</parameter>\n"
        )
        return f"{grammar.literal(before)} {arguments} {grammar.literal(after)}"
