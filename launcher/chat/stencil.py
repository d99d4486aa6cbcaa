"""Rendering most training rows without running the template, which would cost several times as much as encoding them.

Rows of one shape (the same roles, and the same white space around each text) differ only in the words that the
template copies. So it is run on slots, once, and the slots are filled for each row. A row goes through the template
itself if it holds anything that the template looks for, and rows of each shape are compared with it at intervals.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from launcher.chat.conversation import Conversation, Message
from launcher.errors import InputError
from launcher.vocab.literal import Phrases

MAX_SHAPES = 10_000
MAX_MESSAGES = 32
FIRST_USE = 8
"""A stencil costs a few renderings, so rare shapes get none."""
# A template that escapes, recases, reflows or shortens a text spoils one of these, and gets no stencil.
FILLERS = ("", ' "It\'s"\t<É>  &\\ \r\n\n' * 2000)

Shape = tuple[tuple[str, bool, bool, str, str], ...]


@dataclass(slots=True)
class _Stencil:
    uses: int = 0
    forms: list[str] | None = None
    """Format strings, if the shape has proved to need no more."""


class Stencils:
    def __init__(self, render: Callable[[Conversation], list[str]], significant: Phrases) -> None:
        self._render, self._is_significant = render, significant.occur_in
        self._stencils: dict[Shape, _Stencil] = {}

    def render(self, conversation: Conversation) -> list[str]:
        """The same as the function that this was given."""
        if conversation.tools or len(conversation.messages) > MAX_MESSAGES:
            return self._render(conversation)
        parts = []
        words: list[str] = []
        for role, content, reasoning, calls, call_id, trained in conversation.messages:
            core = content.strip()
            if calls or call_id or not core or self._is_significant(content):
                return self._render(conversation)
            if reasoning and (self._is_significant(reasoning) or reasoning != reasoning.strip()):
                return self._render(conversation)
            before, _, after = ("", "", "") if len(core) == len(content) else content.partition(core)
            parts.append((role, trained, bool(reasoning), before, after))
            words += core, reasoning

        shape = tuple(parts)
        if (stencil := self._stencils.get(shape)) is None:
            if len(self._stencils) == MAX_SHAPES:
                self._stencils.clear()
            stencil = self._stencils[shape] = _Stencil()
        stencil.uses += 1
        if stencil.uses == FIRST_USE:
            stencil.forms = self._cut(shape)
        if stencil.forms is None:
            return self._render(conversation)
        texts = [form.format(*words) for form in stencil.forms]
        is_power_of_two = stencil.uses & (stencil.uses - 1) == 0
        if is_power_of_two and (rendered := self._render(conversation)) != texts:
            stencil.forms = None
            return rendered
        return texts

    def _cut(self, shape: Shape) -> list[str] | None:
        try:
            short, long = (self._forms(shape, filler) for filler in FILLERS)
        except InputError:
            return None
        return short if short == long else None

    def _forms(self, shape: Shape, filler: str) -> list[str]:
        def slot(number: int) -> str:
            return f"zQ{number}Qz{filler}zQ"

        messages = tuple(
            Message(role, before + slot(2 * place) + after, slot(2 * place + 1) * reasons, trained=trained)
            for place, (role, trained, reasons, before, after) in enumerate(shape)
        )
        texts = [text.replace(f"Qz{filler}zQ", "QzzQ") for text in self._render(Conversation(messages))]
        return [re.sub(r"zQ(\d+)QzzQ", r"{\1}", text.replace("{", "{{").replace("}", "}}")) for text in texts]
