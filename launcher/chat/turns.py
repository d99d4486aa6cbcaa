"""A conversation as text: the prompt that inference sends for each answer, and what the model should then write."""

import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

from launcher.chat.capabilities import PROBE, Dialect, trial_tool, unveil
from launcher.chat.conversation import END_THINK, THINK, Conversation, Message, ToolCall
from launcher.errors import InputError
from launcher.vocab.literal import Phrases

MAX_CHARACTERS = 200_000_000
"""For the prompts of one conversation together, since each repeats all that came before it."""
PROMPT_THOUGHT = re.compile(rf"({THINK}|({THINK}\s*)?{END_THINK})\s*\Z")
EMPTY_THOUGHT = re.compile(rf"\A({THINK})?\s*{END_THINK}\s*")
QUESTION = Message("user", "?")


class Outline(NamedTuple):
    """What a message consists of, whatever its words."""

    role: str
    has_content: bool
    has_reasoning: bool
    calls: int
    trained: bool


class Turns:
    def __init__(self, dialect: Dialect, stop_tokens: list[str], control_tokens: Phrases) -> None:
        self.dialect = dialect
        self._stop_tokens, self._control_tokens = stop_tokens, control_tokens
        self._omission = lru_cache(maxsize=1024)(self._find_omission)

    def prompt(self, conversation: Conversation) -> str:
        self._refuse_omissions(conversation, for_training=False)
        return unveil(self.dialect.prompt(conversation))

    def pairs(self, conversation: Conversation) -> list[str]:
        """Prompt, answer, prompt, answer and so on: a pair for each answer that is trained."""
        self._refuse_omissions(conversation, for_training=True)
        texts: list[str] = []
        characters = 0
        for _, prompt, answer in self._answers(conversation):
            texts += unveil(prompt), unveil(answer)
            characters += len(prompt)
            if characters > MAX_CHARACTERS:
                raise InputError(f"its prompts add up to over {MAX_CHARACTERS:,} characters", fix="split it")
        return texts

    @cached_property
    def ending(self) -> tuple[str, str]:
        """The token that ends an answer, and what the template writes after that token, which no model writes."""
        exchange = (QUESTION, Message("assistant", PROBE))
        closing = self.dialect.transcript(Conversation(exchange)).partition(PROBE)[2]
        stops = Phrases(self._stop_tokens).pattern
        if found := stops.search(closing) or self._control_tokens.pattern.search(closing):
            return found[0], closing[found.end() :]
        # GLM-4 closes nothing: the model ends its turn by opening the user's.
        following = self.dialect.prompt(Conversation((*exchange, QUESTION))).partition(PROBE)[2]
        if found := stops.match(following.lstrip()):
            return found[0], ""
        return next(iter(self._stop_tokens), ""), ""

    def _answers(self, conversation: Conversation) -> Iterator[tuple[int, str, str]]:
        messages, tools = conversation
        for place, message in enumerate(messages):
            if message.role != "assistant" or not message.trained or place == 0:
                continue
            prompt, answer = self._split(Conversation(messages[: place + 1], tools))
            if answer is None:
                # The template lays out history anew once it is answered, so see how it writes this answer alone.
                _, answer = self._split(Conversation((QUESTION, message), tools))
            if answer is None:
                raise InputError(f"the chat template does not write message {place + 1} after its own prompt")
            yield place, prompt, self._closed(answer, message)

    def _split(self, conversation: Conversation) -> tuple[str, str | None]:
        """The prompt for the last message, and that message if the template writes it as the prompt's sequel."""
        thinking = bool(conversation.messages[-1].reasoning)
        prompt = self.dialect.prompt(conversation.without_answer(), thinking)
        whole = self.dialect.transcript(conversation)
        return prompt, _sequel(prompt, whole, thinking)

    def _closed(self, answer: str, message: Message) -> str:
        end, surplus = self.ending
        if not end:
            raise InputError("the tokenizer has no token to end an answer", fix="set eos_token in its config")
        if message.tool_calls and self.dialect.speaks_glm:
            return answer + "<|observation|>"
        answer = answer.removesuffix(surplus)
        return answer if answer.endswith((end, *self._stop_tokens)) else answer + end

    def _refuse_omissions(self, conversation: Conversation, for_training: bool) -> None:
        outline = tuple(
            Outline(m.role, bool(m.content.strip()), bool(m.reasoning), len(m.tool_calls), m.trained)
            for m in conversation.messages
        )
        if omitted := self._omission(outline, bool(conversation.tools), for_training):
            fix = "use a model whose chat template has a place for that, or take it out of the data"
            raise InputError(f"the chat template cannot express {omitted}", fix=fix)

    def _find_omission(self, outline: tuple[Outline, ...], has_tools: bool, for_training: bool) -> str | None:
        """Templates drop what they do not know in silence. So render a twin made of labels, and see which are lost."""
        twin, names = _labelled(outline, has_tools)
        renderings = self._answers(twin) if for_training else [(len(outline), self.dialect.prompt(twin), "")]
        for last, prompt, answer in renderings:
            shown = {int(number) for number in re.findall(rf"{PROBE}(\d+)", prompt + answer)}
            for number, (place, name, is_reasoning) in enumerate(names):
                # Dropping the reasoning of earlier turns is how reasoning models are meant to be used.
                if number not in shown and (place == last if is_reasoning else place <= last):
                    return name
        return None


def _sequel(prompt: str, whole: str, thinking: bool) -> str | None:
    answer = whole[len(prompt) :]
    if whole.startswith(prompt) and not (thinking and EMPTY_THOUGHT.match(answer)):
        return answer
    # The prompt may open the reasoning or close an empty one, and the written answer need not do the same.
    tags = PROMPT_THOUGHT.search(prompt, max(0, len(prompt) - 40))
    stem = prompt[: tags.start()] if tags else prompt
    if not whole.startswith(stem):
        return None
    answer = EMPTY_THOUGHT.sub("", whole[len(stem) :])
    if stem == prompt:
        return answer
    if prompt.rstrip().endswith(END_THINK):
        return None if thinking else answer
    return answer.lstrip().removeprefix(THINK).lstrip() if thinking else f"\n{END_THINK}\n\n{answer}"


def _labelled(outline: tuple[Outline, ...], has_tools: bool) -> tuple[Conversation, list[tuple[int, str, bool]]]:
    """A conversation of numbered labels, and for each its message's place, its name, and whether it is reasoning."""
    names: list[tuple[int, str, bool]] = []

    def label(place: int, name: str, is_reasoning: bool = False) -> str:
        names.append((place, f"{name} (message {place + 1})" if place >= 0 else name, is_reasoning))
        return f"{PROBE}{len(names) - 1}"

    tools = [trial_tool(label(-1, "tool definitions"))] if has_tools else []
    messages = []
    for place, (role, has_content, has_reasoning, calls, trained) in enumerate(outline):
        beside = " beside a tool call" if calls else ""
        made = [ToolCall(label(place, "several tool calls" if n else "a tool call"), {"a": 1}) for n in range(calls)]
        words = f"text{beside}" if calls else "a tool's result" if role == "tool" else f"this {role} message"
        content = label(place, words) if has_content else ""
        reasoning = label(place, f"reasoning{beside}", is_reasoning=True) if has_reasoning else ""
        messages.append(Message(role, content, reasoning, tuple(made), trained=trained))
    return Conversation(tuple(messages), tuple(tools)), names
