"""DeepSeek: calls between `<｜tool▁calls▁begin｜>` and `<｜tool▁calls▁end｜>`, each with markers of its own."""

import regex

from launcher.chat.grammar import Grammar
from launcher.chat.tool_calls.base import Head, Parsed, Schema, ToolCallParser, Tools, expect, make_call, read_json

CALLS_BEGIN, CALLS_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
BEGIN, SEPARATOR, END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"


class DeepSeekV31(ToolCallParser):
    """V3.1 writes the name, the separator and the arguments."""

    openers = (CALLS_BEGIN, BEGIN)
    head = regex.compile(rf"(?:{CALLS_BEGIN}\s*)?{BEGIN}([^<\n]+){SEPARATOR}")
    trailer = CALLS_END
    before_arguments, after_arguments = f"{BEGIN}{{name}}{SEPARATOR}", END

    def parse(self, head: Head, tools: Tools) -> Parsed:
        arguments, end = read_json(head.string, head.end())
        return [make_call(head[1].strip(), arguments)], expect(head.string, end, *self.after_arguments.split())

    def call_grammar(self, grammar: Grammar, name: str, schema: Schema) -> str:
        before = self.before_arguments.format(name=name)
        return f"{grammar.literal(before)} {grammar.json(schema)} {grammar.literal(self.after_arguments)}"

    def calls_grammar(self, grammar: Grammar, tools: Tools, parallel: bool) -> str:
        calls = super().calls_grammar(grammar, tools, parallel)
        return f"{grammar.literal(CALLS_BEGIN)} {calls} {grammar.optional(CALLS_END)}"


class DeepSeekV3(DeepSeekV31):
    """V3 and R1 write `function`, the separator, the name, and the arguments in a Markdown code block."""

    head = regex.compile(rf"(?:{CALLS_BEGIN}\s*)?{BEGIN}function{SEPARATOR}([^\n]+)\n```json")
    separator = "\n"
    before_arguments, after_arguments = f"{BEGIN}function{SEPARATOR}{{name}}\n```json\n", f"\n```{END}"
