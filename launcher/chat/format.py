"""The one way from a conversation to token ids, for inference and for training."""

import logging
import re
from collections.abc import Collection, Sequence
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from launcher.chat.capabilities import Dialect
from launcher.chat.conversation import END_THINK, THINK, Conversation, Message, as_text
from launcher.chat.stencil import Stencils
from launcher.chat.template import PLAIN, Template
from launcher.chat.turns import Turns
from launcher.config import Config
from launcher.errors import InputError, suggest
from launcher.vocab.encoder import Encoder, Ids
from launcher.vocab.literal import Phrases

log = logging.getLogger(__name__)

MAX_MESSAGES = 1000
CHARACTERS_AT_ONCE = 16_000_000
RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
BARRED = re.compile(r"<[|｜].+[|｜]>")


class Sample(NamedTuple):
    ids: Ids
    supervised: NDArray[np.bool_]
    """True at the tokens that the model should write. Nothing is shifted."""


class ChatFormat:
    def __init__(self, tokenizer: Any, config: Config, stop_ids: Collection[int]) -> None:
        self.encoder = Encoder(tokenizer)
        self._system_prompt = as_text(config.system_prompt, "system_prompt")
        own_template = tokenizer.chat_template if config.apply_chat_template is not False else None
        self.is_plain = not own_template
        """Whether conversations take the plain format, for want of the model's own."""
        asks_for_chat = config.apply_chat_template is True or bool(self._system_prompt)
        self._wraps_text = bool(own_template) or (asks_for_chat and config.apply_chat_template is not False)

        template = _template(own_template or PLAIN, self.encoder, config)
        control = control_tokens(self.encoder, template)
        self._guarded = Phrases(control - _allowed(self.encoder, config))
        eos_first = sorted(stop_ids, key=lambda number: (number != tokenizer.eos_token_id, number))
        stop_tokens = [self.encoder.added[number] for number in eos_first if number in self.encoder.added]
        self._turns = Turns(Dialect(template), stop_tokens, Phrases(control))
        self._stencils = Stencils(self._training_texts, Phrases(control | template.sought | {THINK, END_THINK}))

    def is_raw(self, prompt: str | Conversation) -> bool:
        """Whether the prompt is text to be continued as it stands, rather than something a user says."""
        return isinstance(prompt, str) and not self._wraps_text

    def prompt_ids(self, prompt: str | Conversation) -> list[int]:
        """What inference sends to have the model answer."""
        if not isinstance(prompt, str):
            return self.encoder.encode(self._prompt_text(prompt))
        if not as_text(prompt, "the prompt"):
            raise InputError("the prompt is empty")
        if self._wraps_text:
            return self.prompt_ids(Conversation((Message("user", prompt),)))
        if self._system_prompt:
            raise InputError("a raw prompt has no place for it", "system_prompt", "remove it, or apply_chat_template")
        return self.raw_ids(prompt)

    def raw_ids(self, text: str) -> list[int]:
        """Text with its special tokens parsed, after one BOS if the tokenizer uses one."""
        ids, prefix = self.encoder.encode(as_text(text, "the text")), self.encoder.prefix
        return ids if ids[: len(prefix)] == prefix else prefix + ids

    @cached_property
    def end_ids(self) -> frozenset[int]:
        """The token that ends an answer in this format. A base model's config files often do not list it."""
        try:
            end, _ = self._turns.ending
        except InputError:  # a template may refuse the trial exchange and still take the user's prompts
            return frozenset()
        return frozenset(number for number, token in self.encoder.added.items() if token == end)

    def training_samples(self, conversations: Sequence[Conversation]) -> list[list[Sample] | InputError]:
        """For each conversation its samples, or why it has none. Give this many conversations at a time.

        Each answer follows exactly the ids that inference would send for it. Answers share a sample for as long as
        the sample so far is the start of the next prompt, which is throughout unless the template rewrites history.
        """
        results: list[list[Sample] | InputError] = []
        waiting: list[list[str] | InputError] = []
        characters = 0
        for conversation in conversations:
            try:
                texts = self._stencils.render(conversation)
            except InputError as error:
                waiting.append(error)
                continue
            waiting.append(texts)
            characters += len(texts[-2]) * len(texts) // 2
            if characters > CHARACTERS_AT_ONCE:
                results += self._encode(waiting)
                waiting, characters = [], 0
        return results + self._encode(waiting)

    def _encode(self, rendered: list[list[str] | InputError]) -> list[list[Sample] | InputError]:
        texts = [text for pairs in rendered if isinstance(pairs, list) for text in pairs]
        ids, offsets = self.encoder.encode_pairs(texts)
        is_answer = np.repeat(np.arange(len(texts)) % 2 == 1, np.diff(offsets))
        bounds = offsets[::2].tolist()
        turns = (Sample(ids[start:end], is_answer[start:end]) for start, end in pairwise(bounds))
        results: list[list[Sample] | InputError] = []
        for pairs in rendered:
            if isinstance(pairs, InputError):
                results.append(pairs)
            elif len(pairs) == 2:
                results.append([next(turns)])
            else:
                results.append(_joined([next(turns) for _ in pairs[::2]]))
        return results

    def _prompt_text(self, conversation: Conversation) -> str:
        if not conversation.messages or conversation.messages[-1].role == "assistant":
            raise InputError("there is nothing to answer", fix="end the conversation with a user or tool message")
        return self._turns.prompt(self._prepared(conversation))

    def _training_texts(self, conversation: Conversation) -> list[str]:
        for number, message in enumerate(conversation.messages, 1):
            if message.role == "assistant" and message.trained and not (message.content.strip() or message.tool_calls):
                raise InputError(f"message {number}: the answer is empty")
        if not (texts := self._turns.pairs(self._prepared(conversation))):
            raise InputError("there is no answer to train on", fix="give the row an output, or an assistant message")
        return texts

    def _prepared(self, conversation: Conversation) -> Conversation:
        messages, tools = conversation
        if len(messages) > MAX_MESSAGES:
            raise InputError(f"the conversation has more than {MAX_MESSAGES:,} messages", fix="split it")
        if self._system_prompt and messages and messages[0].role != "system":
            messages = (Message("system", self._system_prompt), *messages)
        return guarded(Conversation(messages, tools), self._guarded)


def guarded(conversation: Conversation, tokens: Phrases) -> Conversation:
    """With the tokens disguised in all that the assistant did not write."""
    disguise = tokens.disguise_in
    messages = (
        m if m.role == "assistant" else Message(m.role, disguise(m.content), tool_call_id=disguise(m.tool_call_id))
        for m in conversation.messages
    )
    return Conversation(tuple(messages), tuple(map(disguise, conversation.tools)))


def _joined(turns: list[Sample]) -> list[Sample]:
    samples: list[Sample] = []
    for ids, is_answer in turns:
        supervised = is_answer.copy()
        length = len(samples[-1].ids) if samples else 0
        if length and not supervised[:length].any() and np.array_equal(ids[:length], samples[-1].ids):
            supervised[:length] = samples.pop().supervised
        samples.append(Sample(ids, supervised))
    return samples


def _template(source: Any, encoder: Encoder, config: Config) -> Template:
    now = datetime.fromisoformat(config.chat_template_date) if config.chat_template_date else datetime.now()
    variables = dict(encoder.tokenizer.special_tokens_map)
    if source is PLAIN:
        start = "".join(encoder.tokenizer.convert_ids_to_tokens(encoder.prefix))
        variables = {"eos_token": "", **variables, "start_of_text": start}
    template = Template(source, variables | config.chat_template_kwargs, now)
    for name in config.chat_template_kwargs:
        if name in RESERVED_VARIABLES:
            raise InputError("this comes from each conversation", f"chat_template_kwargs.{name}", "remove the key")
        if name not in template.names:
            hint = suggest(name, template.names)
            log.warning(
                "chat_template_kwargs.%s is not used by this model's chat template%s", name, f": {hint}" if hint else ""
            )
    return template


def control_tokens(encoder: Encoder, template: Template) -> set[str]:
    """Tokens that steer the model. The special flag is not enough: DeepSeek's roles and Qwen's tool tags lack it."""
    return {
        token
        for number, token in encoder.added.items()
        if number in encoder.special_ids
        or token in (THINK, END_THINK)
        or BARRED.fullmatch(token)
        or (token.startswith(("<", "[")) and token in template.source)
    }


def _allowed(encoder: Encoder, config: Config) -> set[str]:
    known = set(encoder.added.values())
    for token in config.allowed_special_tokens:
        if token not in known:
            fix = suggest(token, known) or "add it with `mindlaunch tokenizer add`"
            raise InputError(f"{token} is not an added token of this tokenizer", "allowed_special_tokens", fix)
    return set(config.allowed_special_tokens)
