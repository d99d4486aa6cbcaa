"""Which tokens of a rendered chat the assistant wrote, for `return_assistant_tokens_mask`."""

from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.chat.capabilities import THINKING_SWITCHES, TemplateCapabilities, Turn
from launcher.chat.endings import Endings
from launcher.chat.template import GENERATION_MARK, Template, Variables
from launcher.errors import InputError
from launcher.vocab.encoder import Encoder
from launcher.vocab.literal import MARK

Span = tuple[int, int]
"""The start and end of some characters."""
SPAN_EDGE = "\ud802"
NO_THINKING = dict.fromkeys(THINKING_SWITCHES, False)


def marked_spans(template: Template, turns: list[Turn], tools: Any, variables: Variables) -> list[Span]:
    """The text of the template's `{% generation %}` blocks."""
    parts = template.render(turns, tools, {**variables, GENERATION_MARK: SPAN_EDGE}).split(SPAN_EDGE)
    edges = list(accumulate(map(len, parts)))
    return list(zip(edges[::2], edges[1::2], strict=False))


def answer_spans(
    capabilities: TemplateCapabilities, endings: Endings, text: str, turns: list[Turn], tools: Any, variables: Variables
) -> list[Span]:
    """For a template with no such blocks: each answer, from the end of its prompt to the token that ends it."""
    render, spans = capabilities.template.render, []
    for place, turn in enumerate(turns):
        if turn["role"] != "assistant" or turn.get("weight") in (0, "0"):
            continue
        transcript = render(turns[: place + 1], tools, {**variables, "add_generation_prompt": False})
        start = _prompt_length(capabilities, transcript, turns[:place], tools, variables)
        if start is None and place == 0 and isinstance(turn["content"], str):
            start = transcript.rfind(turn["content"].strip())  # many templates fail on a prompt with no messages
        if start is None or start < 0:
            raise _misleading("this template rewrites earlier turns")
        closed = transcript[:start] + endings.close(
            transcript[start:], bool(turn.get("tool_calls") or turn.get("metadata"))
        )
        # The end token may be absent: GLM's is the opening of the next turn, which need not follow.
        written = closed if text.startswith(closed) or len(closed) <= len(transcript) else transcript
        if not text.startswith(written):
            raise _misleading("this template rewrites earlier turns")
        spans.append((start, len(written)))
    return spans


def token_mask(encoder: Encoder, text: str, spans: list[Span], must_align: bool) -> NDArray[np.bool_]:
    """True for each token that overlaps a span. With `must_align`, no token may reach into a span from before it."""
    if MARK in text:  # escaped tokens have no offsets, so encode the text up to each edge
        ids = encoder.encode(text)
        edges = [[_tokens_before(encoder.encode(text[:edge]), ids) for edge in span] for span in spans]
        ranges = [(first, last + (not is_whole), aligned) for (first, aligned), (last, is_whole) in edges]
        length = len(ids)
    else:
        encoded = encoder.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, ends = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        firsts = [int(np.searchsorted(ends, start, "right")) for start, _ in spans]
        ranges = [
            (first, int(np.searchsorted(starts, end)), first == len(starts) or starts[first] >= start)
            for first, (start, end) in zip(firsts, spans, strict=True)
        ]
        length = len(starts)
    mask = np.zeros(length, np.bool_)
    for first, last, aligned in ranges:
        if must_align and not aligned:
            raise _misleading("the model would write this in other tokens")
        mask[first:last] = True
    return mask


def _prompt_length(
    capabilities: TemplateCapabilities, transcript: str, history: list[Turn], tools: Any, variables: Variables
) -> int | None:
    """As in training, the empty reasoning block of a prompt that turns thinking off is not part of the answer."""
    prompts = []
    for switches in (NO_THINKING, {}):
        try:
            prompt = capabilities.template.render(
                history, tools, {**variables, **switches, "add_generation_prompt": True}
            )
        except InputError:
            return None
        if transcript.startswith(prompt):
            return len(prompt)
        prompts.append(prompt.removesuffix(capabilities.markers.at_end_of(prompt)))
    return len(prompts[-1]) if transcript.startswith(prompts[-1]) else None


def _tokens_before(start: list[int], whole: list[int]) -> tuple[int, bool]:
    """How many tokens the two have in common at the start, and whether that is all of the first."""
    count = next((n for n, (one, other) in enumerate(zip(start, whole, strict=False)) if one != other), len(start))
    return count, count == len(start)


def _misleading(cause: str) -> InputError:
    fix = "use build_dataset, which trains each answer after its own prompt"
    return InputError(f"{cause}, so no one mask shows what it should learn", "return_assistant_tokens_mask", fix)
