"""Running a chat template as transformers does. Templates come with models, so they run in a sandbox."""

import json
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from jinja2 import TemplateSyntaxError, nodes

from launcher.chat.sandbox import MEND, Sandbox, render
from launcher.errors import InputError

PLAIN = (
    "{{ start_of_text }}{% for message in messages %}"
    "{% if message.role == 'system' %}{{ message.content + '\n\n' }}"
    "{% elif message.role == 'user' %}{{ '### Instruction:\n' + message.content + '\n\n' }}"
    "{% elif message.role == 'assistant' %}{{ '### Response:\n' + message.content + eos_token + '\n\n' }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}{{ '### Response:\n' }}{% endif %}"
)
"""The format for a model with no template of its own."""
MAX_SOURCE_CHARACTERS = 200_000
FREE_CHARACTERS = 1_000_000
"""What a rendering may build besides its copies of what it is given."""
ROLE_NAMES = frozenset({"system", "developer", "user", "assistant", "model", "tool", "function"})
# transformers' own tag for marking answers. Answers are found another way here, so its body is simply kept.
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


class Template:
    def __init__(self, source: str | Mapping[str, str], variables: Mapping[str, Any], now: datetime) -> None:
        named = {"default": source} if isinstance(source, str) else source
        if "default" not in named:
            raise InputError(f"none of the chat templates ({', '.join(named)}) is named default", "chat_template")
        self._variables = {"raise_exception": _refuse, "strftime_now": now.strftime, "documents": None, **variables}
        self._variables_size = len(str(variables))
        sources = {key: named[key] for key in ("default", "tool_use") if key in named}
        if max(map(len, sources.values())) > MAX_SOURCE_CHARACTERS:
            raise InputError(f"longer than {MAX_SOURCE_CHARACTERS:,} characters", "chat_template", MEND)
        self.source = "\n".join(sources.values())
        sandbox = Sandbox(tojson=_to_json)
        try:
            trees = {key: sandbox.parse(GENERATION_TAG.sub(_as_block, text)) for key, text in sources.items()}
            for tree in trees.values():  # an escape can spell a lone surrogate, which no tokenizer takes
                "".join(str(constant.value) for constant in tree.find_all(nodes.Const)).encode()
            self.names = {name.name for tree in trees.values() for name in tree.find_all(nodes.Name)}
            """The variables that it mentions."""
            self.sought = {text for tree in trees.values() for text in _sought(tree)} - ROLE_NAMES
            """The strings that it may look for in a message."""
            self._compiled = {key: sandbox.metered_template(tree) for key, tree in trees.items()}
        except TemplateSyntaxError as error:
            raise InputError(f"not valid Jinja at line {error.lineno}: {error}", "chat_template", MEND) from None
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:  # from Python, which Jinja compiles to
            cause = f"not valid Jinja, or nested too deeply: {getattr(error, 'msg', error)}"
            raise InputError(cause, "chat_template", MEND) from None

    def render(self, messages: list[dict[str, Any]], tools: list[Any] | None = None, **variables: Any) -> str:
        compiled = self._compiled["tool_use" if tools and "tool_use" in self._compiled else "default"]
        given = variables | {"messages": messages, "tools": tools}
        copies = 100 + 4 * len(messages)  # some templates copy all the text so far at each message
        try:
            characters = FREE_CHARACTERS + copies * (self._variables_size + len(str(given)))
            return render(compiled, self._variables | given, characters)
        except InputError:
            raise
        except Exception as error:  # a template is a program, and can fail as any program can
            raise InputError(f"the chat template fails on this conversation: {type(error).__name__}: {error}") from None


def _as_block(tag: re.Match[str]) -> str:
    return tag[1] + ("endif" if tag[2] else "if true")


def _refuse(reason: str) -> None:
    raise InputError(f"the chat template refuses this conversation: {reason}")


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _sought(node: nodes.Node) -> Iterator[str]:
    """Every string constant but those that are plainly just printed, used as a key, or stripped as white space."""
    method = node.node.attr if isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr) else None
    function = node.node.name if isinstance(node, nodes.Call) and isinstance(node.node, nodes.Name) else None
    is_inert = isinstance(node, nodes.Output | nodes.Add | nodes.Concat | nodes.Getitem)
    is_inert |= method in ("get", "join") or function in ("raise_exception", "strftime_now")
    for child in node.iter_child_nodes():
        if not isinstance(child, nodes.Const):
            yield from _sought(child)
        elif isinstance(child.value, str) and method in ("strip", "lstrip", "rstrip"):
            yield from "".join(child.value.split())
        elif isinstance(child.value, str) and not is_inert:
            yield child.value
