"""Templates disagree on the fields of a message. This finds what one expects by trying it, and writes them so."""

import json
from collections import deque
from contextlib import suppress
from functools import cached_property
from typing import Any

from launcher.chat.conversation import END_THINK, THINK, Conversation, Message, ToolCall
from launcher.chat.template import Template
from launcher.errors import InputError

PROBE = "zqxprobe"
QUESTION = {"role": "user", "content": "?"}
VEILED_END_THINK = "\ud801"
"""Stands for </think> where the text must not be cut at it. What a Dialect writes holds it until `unveil`."""
THINKING_SWITCHES = ("enable_thinking", "thinking")


class Dialect:
    def __init__(self, template: Template) -> None:
        self.template = template

    def prompt(self, conversation: Conversation, thinking: bool | None = None) -> str:
        """The conversation and the opening of the next answer. With `thinking` left out, the config decides."""
        switches = {} if thinking is None else dict.fromkeys(THINKING_SWITCHES, thinking)
        return self.render(conversation, add_generation_prompt=True, **switches)

    def transcript(self, conversation: Conversation) -> str:
        """The conversation, with the reasoning of its last message kept whatever the template does to history."""
        switches = dict.fromkeys(THINKING_SWITCHES, bool(conversation.messages[-1].reasoning))
        return self.render(conversation, add_generation_prompt=False, **switches)

    def render(self, conversation: Conversation, add_generation_prompt: bool, **variables: Any) -> str:
        turns: list[dict[str, Any]] = []
        tools = list(conversation.tools) or None
        if tools and self.speaks_glm:
            turns.append({"role": "system", "content": "", "tools": tools})
        unanswered: deque[tuple[str, str]] = deque()
        calls_made = 0
        for number, message in enumerate(conversation.messages, 1):
            turn: dict[str, Any] = {"role": message.role, "content": message.content}
            if message.role == "assistant":
                is_last = number == len(conversation.messages) and not add_generation_prompt
                turn |= self._words(message, is_last)
            if message.role == "tool":
                turn |= self._result_fields(message, unanswered)
            if not message.tool_calls:
                turns.append(turn)
                continue
            # Mistral's templates insist on ids of nine letters and digits.
            ids = [call.id or f"call{place:05}" for place, call in enumerate(message.tool_calls, calls_made)]
            unanswered = deque(zip(ids, (call.name for call in message.tool_calls), strict=True))
            calls_made += len(ids)
            turns += self._with_calls(turn, message.tool_calls, ids)
        return self.template.render(turns, tools, add_generation_prompt=add_generation_prompt, **variables)

    def _words(self, message: Message, is_last: bool) -> dict[str, str]:
        content, reasoning = (
            text.replace(END_THINK, VEILED_END_THINK) for text in (message.content, message.reasoning)
        )
        if not reasoning:
            return {"content": content}
        if self.reasoning_field:
            return {"content": content, self.reasoning_field: reasoning}
        return {"content": f"{THINK}\n{reasoning}\n{VEILED_END_THINK if is_last else END_THINK}\n\n{content}"}

    def _with_calls(self, turn: dict[str, Any], calls: tuple[ToolCall, ...], ids: list[str]) -> list[dict[str, Any]]:
        if self.speaks_glm:
            said = [turn] if turn["content"] else []
            return said + [{"role": "assistant", "metadata": c.name, "content": _json(c.arguments)} for c in calls]
        written = [
            _call(call_id, call.name, call.arguments if self.takes_argument_objects else _json(call.arguments))
            for call_id, call in zip(ids, calls, strict=True)
        ]
        return [turn | {"tool_calls": written}]

    def _result_fields(self, message: Message, unanswered: deque[tuple[str, str]]) -> dict[str, str]:
        """A result with no id of its own answers the oldest open call."""
        if self.speaks_glm:
            return {"role": "observation"}
        if not unanswered:
            return {"tool_call_id": message.tool_call_id} if message.tool_call_id else {}
        call = next((call for call in unanswered if call[0] == message.tool_call_id), unanswered[0])
        unanswered.remove(call)
        return {"tool_call_id": call[0], "name": call[1]}

    @cached_property
    def reasoning_field(self) -> str | None:
        """Where the template reads reasoning. With no such field, it goes in the text between think tags."""
        fields = ("reasoning_content", "thinking", "reasoning")
        return next((field for field in fields if PROBE in self._try(**{field: PROBE})), None)

    @cached_property
    def takes_argument_objects(self) -> bool:
        """False where the template wants JSON text: given an object, it fails or prints Python's spelling."""
        text = self._try([trial_tool("f")], tool_calls=[_call("call00000", "f", {"key": PROBE})])
        return PROBE in text and f"'{PROBE}'" not in text

    @cached_property
    def speaks_glm(self) -> bool:
        """GLM-4 lists tools inside a message, names a call in `metadata` and takes results from `observation`."""
        return PROBE in self._try(metadata=PROBE)

    def _try(self, tools: list[Any] | None = None, /, **fields: Any) -> str:
        with suppress(InputError):
            answer = {"role": "assistant", "content": "!", **fields}
            switches = dict.fromkeys(THINKING_SWITCHES, True)
            return self.template.render([QUESTION, answer], tools, add_generation_prompt=False, **switches)
        return ""


def unveil(text: str) -> str:
    return text.replace(VEILED_END_THINK, END_THINK)


def trial_tool(name: str) -> dict[str, Any]:
    """The least definition that a template will take."""
    parameters = {"type": "object", "properties": {}, "required": []}
    return {"type": "function", "function": {"name": name, "description": "?", "parameters": parameters}}


def _call(call_id: str, name: str, arguments: object) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
