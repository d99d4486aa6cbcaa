"""GLM's two ways to write calls."""

import re

import regex

from launcher.chat.grammar import Grammar, one_of, regex_literal
from launcher.chat.tool_calls.base import Head, Parsed, Schema, ToolCallParser, Tools, expect, make_call, read_json
from launcher.chat.tool_calls.tagged import arguments_grammar, read_arguments

ARGUMENT = re.compile(
    r"\s*<arg_key>([^\n]*?)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>))", re.DOTALL
)


class Glm45(ToolCallParser):
    """GLM-4.5 and later: `<tool_call>f<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`."""

    openers = ("<tool_call>",)
    head = regex.compile(r"<tool_call>([^\s<{][^\n<]{0,200}+)\s*(<arg_key>|</tool_call>)")
    separator = "\n"

    def parse(self, head: Head, tools: Tools) -> Parsed:
        name = head[1].strip()
        arguments, end = read_arguments(ARGUMENT, head.string, head.start(2), tools.get(name, {}))
        return [make_call(name, arguments)], expect(head.string, end, "</tool_call>")

    def call_grammar(self, grammar: Grammar, name: str, schema: Schema) -> str:
        line = grammar.optional("\n")  # GLM-4.7 writes no line breaks

        def opening(key: str) -> str:
            return f"{line} {grammar.literal(f'<arg_key>{key}</arg_key>')} {line} {grammar.literal('<arg_value>')}"

        arguments = arguments_grammar(grammar, name, schema, opening, "</arg_value>")
        return f"{grammar.literal(f'<tool_call>{name}')} {arguments} {line} {grammar.literal('</tool_call>')}"


class Glm4(ToolCallParser):
    """GLM-4: a message whose first line is the tool's name, and whose body is the arguments."""

    openers = ("<|assistant|>",)
    may_open_answer = True
    head = regex.compile(r"(?:<\|assistant\|>)?([\w.-]{1,64}) ?\n\{")  # GLM-4-0414's template writes the space
    separator = "<|assistant|>"

    def parse(self, head: Head, tools: Tools) -> Parsed:
        if head[1] not in tools:  # with no marker, only the name tells a call from text
            raise ValueError("not one of the tools")
        arguments, end = read_json(head.string, head.end() - 1)
        return [make_call(head[1], arguments)], end

    def unmarked_starts(self, tools: Tools) -> list[str]:
        return [regex_literal(name + start) for name in tools for start in ("\n{", " \n{")]

    def call_grammar(self, grammar: Grammar, name: str, schema: Schema) -> str:
        first_line = one_of([grammar.literal(name + end) for end in ("\n", " \n")])
        return f"{first_line} {grammar.json(schema)}"
