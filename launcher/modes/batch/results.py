"""A prompt and its answers as rows of the result file."""

import base64
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from launcher.config import Config
from launcher.data import exact_json
from launcher.errors import InputError
from launcher.modes.batch.inputs import Prompt
from launcher.store.journal import Result

if TYPE_CHECKING:
    from launcher.llm import Completion

OUR_COLUMNS = frozenset(
    {"sample", "text", "reasoning", "finish_reason", "prompt_tokens", "completion_tokens"}
    | {"token_ids", "logprobs", "error"}
)


def result_of(prompt: Prompt, completions: Sequence["Completion"], config: Config) -> Result:
    """A prompt with an error of its own has no completions."""
    error = prompt.error or next((completion.error for completion in completions if completion.error), None)
    samples = config.generation_config.num_return_sequences or 1
    if error:
        answers = [_no_answer(f"{prompt.where}: {error}", config)] * (len(completions) or samples)
    else:
        answers = [_answer(completion, config) for completion in completions]
    if len(answers) > 1 or samples > 1:
        answers = [{"sample": sample, **answer} for sample, answer in enumerate(answers)]
    head = {"id": prompt.number if prompt.id is None else prompt.id, **_passed_through(prompt.columns)}
    try:
        rows = b"\n".join([exact_json.dumps(head | answer, _as_text) for answer in answers])
    except TypeError as problem:
        unwritable = InputError(f"the row cannot be written as JSON ({problem})")
        return result_of(prompt._replace(columns={}, error=unwritable), [], config)
    cut = sum(answer["finish_reason"] == "length" for answer in answers)
    return Result(prompt.number, bool(error), cut, sum(answer["completion_tokens"] for answer in answers), rows)


def _answer(completion: "Completion", config: Config) -> dict[str, Any]:
    row: dict[str, Any] = {"text": completion.text}
    if completion.reasoning:
        row["reasoning"] = completion.reasoning
    row["finish_reason"] = completion.finish_reason
    row["prompt_tokens"] = completion.prompt_tokens
    row["completion_tokens"] = len(completion.token_ids)
    if config.save_token_ids:
        row["token_ids"] = completion.token_ids
    if completion.logprobs:
        row["logprobs"] = completion.logprobs
    row["error"] = None
    return row


def _no_answer(error: str, config: Config) -> dict[str, Any]:
    row = {"text": "", "finish_reason": "error", "prompt_tokens": 0, "completion_tokens": 0}
    return row | ({"token_ids": []} if config.save_token_ids else {}) | {"error": error}


def _passed_through(columns: dict[str, Any]) -> dict[str, Any]:
    if OUR_COLUMNS.isdisjoint(columns):
        return columns
    renamed = {}
    for name, value in columns.items():
        if name in OUR_COLUMNS:
            while name in columns:
                name = f"input_{name}"
        renamed[name] = value
    return renamed


def _as_text(value: object) -> str:
    """Parquet has types that JSON lacks: bytes, decimals, durations."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
