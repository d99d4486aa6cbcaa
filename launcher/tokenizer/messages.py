"""What the tokenizer's own `apply_chat_template` does around transformers', which drops or forges turns in silence."""

import inspect
import json
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from launcher.chat.capabilities import Dialect, unveil
from launcher.chat.conversation import Conversation, from_messages
from launcher.chat.format import ChatFormat, control_tokens, guarded
from launcher.chat.sandbox import RunawayError
from launcher.chat.template import GENERATION_TAG, Template
from launcher.chat.turns import Turns
from launcher.config import Config
from launcher.errors import InputError
from launcher.vocab.encoder import Encoder
from launcher.vocab.library import import_transformers
from launcher.vocab.literal import Phrases
from launcher.vocab.special import stop_ids

VERBATIM = "{{ messages[0].content }}"
"""A template for text that is already rendered, so that transformers still pads and truncates it."""


def apply_template(tokenizer: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    options = inspect.signature(stock).bind(*args, **kwargs).arguments
    conversation, variables = options.pop("conversation"), options.pop("kwargs", {})
    if not isinstance(conversation, list | tuple) or not conversation:
        raise InputError("expected a list of messages, or a list of such lists", "conversation")
    is_batch = isinstance(conversation[0], list | tuple)
    chats = conversation if is_batch else [conversation]
    source = tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
    turns = _turns(source, tokenizer.bos_token or "", tokenizer.eos_token or "")
    dialect = turns.dialect
    if tools := options.get("tools"):
        describe = import_transformers().utils.get_json_schema
        tools = options["tools"] = [describe(tool) if callable(tool) else tool for tool in tools]

    tidy = [[_tidy(turn, number, dialect) for number, turn in enumerate(chat, 1)] for chat in chats]
    with_tools = [chat for chat in tidy if tools or any(m.get("tool_calls") or m["role"] == "tool" for m in chat)]
    for chat in with_tools:
        turns.prompt(from_messages(chat, tools))  # refuses what the template would drop
    control = Phrases(())
    if options.get("tokenize", True):
        control = Phrases(control_tokens(Encoder(tokenizer), dialect.template) - set(tokenizer.allowed_special_tokens))
        options |= {key: control.disguise_in(options[key]) for key in ("tools", "documents") if key in options}
    prompts = bool(options.get("add_generation_prompt"))
    if with_tools and dialect.speaks_glm:
        texts = [dialect.render(guarded(_for_glm(chat, tools), control), prompts, **variables) for chat in tidy]
        tidy = [[{"role": "user", "content": unveil(text)}] for text in texts]
        source = options["chat_template"] = VERBATIM
    else:
        tidy = [[turn if turn["role"] == "assistant" else control.disguise_in(turn) for turn in chat] for chat in tidy]
        given = variables | {"add_generation_prompt": prompts, "documents": options.get("documents")}
        for chat in tidy:
            _refuse_runaway(dialect.template, chat, tools, given)
    needs_mask = not GENERATION_TAG.search(source) and options.pop("return_assistant_tokens_mask", False)
    if needs_mask:
        options["return_dict"] = True
    result = stock(tidy if is_batch else tidy[0], **options, **variables)
    if needs_mask:
        is_nested = is_batch or options.get("return_tensors")
        masks = _answer_masks(tokenizer, chats, tools, variables, result, bool(is_nested))
        result["assistant_masks"] = masks if is_nested else masks[0]
        result.convert_to_tensors(options.get("return_tensors"))
    return result


@lru_cache(maxsize=8)
def _turns(source: str, bos: str, eos: str) -> Turns:
    return Turns(Dialect(Template(source, {"bos_token": bos, "eos_token": eos}, datetime.now())), [], Phrases(()))


def _refuse_runaway(template: Template, chat: list[dict[str, Any]], tools: Any, variables: dict[str, Any]) -> None:
    """transformers runs a template with no limits. Any other failure is left for it to raise in its own way."""
    try:
        template.render(chat, tools, **variables)
    except InputError as error:
        if isinstance(error, RunawayError):
            raise


def _for_glm(chat: list[dict[str, Any]], tools: Any) -> Conversation:
    """GLM-4's template reads neither `tools` nor `tool_calls`, so the Dialect has to lay the whole chat out."""
    if any(turn.get("metadata") or turn.get("tools") for turn in chat):
        cause = "GLM-4's own message fields, metadata and tools, are mixed with OpenAI's way of using tools"
        raise InputError(cause, "conversation", "use one of the two throughout")
    return from_messages(chat, tools)


def _tidy(turn: Any, number: int, dialect: Dialect) -> dict[str, Any]:
    """A message in the shape that the template reads. What it can read already, its own roles included, is kept."""
    source = dialect.template.source
    role = turn["role"] if isinstance(turn, dict) and isinstance(turn.get("role"), str) else None
    is_known = role in ("system", "user", "assistant") or f"'{role}'" in source or f'"{role}"' in source
    is_known |= role == "observation" and dialect.speaks_glm
    is_plain = is_known and not (turn.get("tool_calls") or turn.get("function_call"))
    if is_plain and isinstance(turn.get("content"), str):
        return turn
    try:
        message = from_messages([turn]).messages[0]
    except InputError as error:
        raise InputError(error.cause.replace("message 1", f"message {number}", 1), fix=error.fix) from None
    kept = {key: value for key, value in turn.items() if key not in ("from", "value", "tool_calls")}
    kept |= {"role": role if is_known else message.role, "content": message.content}
    if message.reasoning:
        kept[dialect.reasoning_field or "reasoning_content"] = message.reasoning
    if message.tool_calls:
        kept["tool_calls"] = []
    for call in message.tool_calls:
        arguments = call.arguments if dialect.takes_argument_objects else json.dumps(call.arguments, ensure_ascii=False)
        written = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
        kept["tool_calls"].append(written | {"id": call.id} if call.id else written)
    return kept


def _answer_masks(
    tokenizer: Any, chats: Any, tools: Any, variables: dict[str, Any], encoded: Any, is_nested: bool
) -> list[list[int]]:
    """transformers gives all zeros unless the template marks its answers, which hardly any does."""
    config = Config(chat_template_kwargs=variables, allowed_special_tokens=tokenizer.allowed_special_tokens)
    chat_format = ChatFormat(tokenizer, config, stop_ids(Path(tokenizer.name_or_path), tokenizer))
    all_samples = chat_format.training_samples([from_messages(chat, tools) for chat in chats])
    rows, attended = (encoded[key] if is_nested else [encoded[key]] for key in ("input_ids", "attention_mask"))
    masks = []
    for samples, row, attention in zip(all_samples, rows, attended, strict=True):
        if isinstance(samples, InputError):
            raise samples
        (ids, supervised), *others = samples
        places = np.flatnonzero(attention)[: len(ids)]
        agrees = np.asarray(row)[places] == ids[: len(places)]
        # The last end token may be absent: GLM-4's is the opening of the user's turn, which need not follow.
        if others or not agrees[: len(ids) - 1].all():
            cause = "this template rewrites earlier turns" if others else "the model would write this in other tokens"
            fix = "use build_dataset, which trains each answer after its own prompt"
            raise InputError(f"{cause}, so no one mask shows what it should learn", "return_assistant_tokens_mask", fix)
        mask = np.zeros(len(row), int)
        mask[places] = supervised[: len(places)] & agrees
        masks.append(mask.tolist())
    return masks
