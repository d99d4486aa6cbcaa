"""What the columns of a training row and the keys of its messages mean.

Every column and key is accounted for here. One with a known meaning is used, or refused by name. Any other is recorded
in `RowReader.unread`, for the run's summary to name.
"""

import math
import reprlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from launcher.chat.conversation import (
    CALL_KEYS,
    CONTENT_KEYS,
    PART_KEYS,
    REASONING_KEYS,
    ROLE_KEYS,
    ROLES,
    SWITCH_KEYS,
    TURN_COLUMNS,
    WEIGHT_KEYS,
    Conversation,
    Message,
    as_text,
    from_alpaca,
    from_messages,
    from_row,
    loss_weight,
    parse_answer,
)
from launcher.data.exact_json import loads
from launcher.data.readers.chunks import plain
from launcher.errors import InputError

# The names that data sets give to each part of a row. Where a row has several, the first is used.
QUESTION = ("instruction", "query", "question", "problem", "prompt")
DETAILS = ("input", "context")
ANSWER = ("output", "response", "completion", "answer")
SYSTEM = ("system", "system_prompt")
TOOLS = ("tools", "functions")
CHOSEN = ("chosen", "chosen_messages", "chosen_response", "response_chosen", "preferred_output")
REJECTED = ("rejected", "rejected_messages", "rejected_response", "response_rejected", "non_preferred_output")
LABEL = ("label", "kto_tag")
ALTERNATIVES = (TURN_COLUMNS, QUESTION, ANSWER, SYSTEM, TOOLS, REASONING_KEYS, CHOSEN, REJECTED, LABEL)
CHAT_COLUMNS = (*(name for names in ALTERNATIVES for name in names), *DETAILS, "history", "weight")

MEDIA = frozenset(
    f"{kind}{ending}" for kind in ("image", "video", "audio") for ending in ("", "s", "_url", "_urls", "_path")
)
UNSUPPORTED_COLUMNS = frozenset({"documents", "chat_template_kwargs", "enable_thinking"})
UNSUPPORTED_KEYS = frozenset({*TOOLS, "train_detail", "training_detail"})
COLUMNS = frozenset({*CHAT_COLUMNS, *WEIGHT_KEYS, *MEDIA, *UNSUPPORTED_COLUMNS, "text"})
LISTS_IN_CELLS = frozenset({*MEDIA, *UNSUPPORTED_COLUMNS, *TURN_COLUMNS, *TOOLS, "history"})

PLAIN_ROW = ("instruction", "input", "output")
NOT_IN_PLAIN_ROWS = COLUMNS.difference(PLAIN_ROW, ["text"])
PLAIN_MESSAGE = frozenset({"role", "content"}), frozenset({"from", "value"})
PAIR_KEYS = ("system", "human", "user", "input", "assistant", "output")
"""ms-swift and XTuner write a question and its answer as one object."""
MAX_UNREAD = 50


class Dropped(InputError):
    """Why a row that is not malformed gives no sample. It is counted and listed with the rejects, and stops nothing."""


class Example(NamedTuple):
    conversation: Conversation
    raw: tuple[str, str] | None = None
    """The row's prompt and completion, if it is nothing more than these two texts."""


class RowReader:
    """Reads one source's rows. Each method takes the columns that it uses out of the row, so the rest are unread."""

    def __init__(self, columns: Mapping[str, str], ignored: Collection[str] = (), preference: str = "error") -> None:
        self._mapping, self._preference = columns, preference
        self._ignored = {*ignored, *map(plain, ignored)}
        # A column gives way to one that `columns` maps to its name, or to another name for the same thing.
        self._replaced = {*columns, *(name for names in ALTERNATIVES if columns.keys() & names for name in names)}
        self.wanted = frozenset({*columns.values(), *ignored})
        """The names that the config gives, which keep their spelling."""
        self.unread: dict[str, None] = {}
        """The names of the columns and message keys that held something and were not used, in the order met."""
        self.mapped: set[str] = set()
        """The values of `columns` that some row had."""

    def text(self, fields: Mapping[str, Any]) -> Any:
        row = self._row(fields)
        if "text" not in row:
            if (value := fields.get(self._mapping.get("text", "text"), ...)) is ...:
                raise _missing(["text"], fields, "or use ChatDataHandler for conversations")
            if value == "":
                raise Dropped("it has no text")
            raise InputError("text is null", fix="give every row its text")
        text = row.pop("text")
        self._note(row)
        return text

    def alpaca(self, fields: Mapping[str, Any]) -> Example:
        absent = [name for name in ("instruction", "output") if self._mapping.get(name, name) not in fields]
        if absent and (absent != ["output"] or {*fields, *self._mapping}.isdisjoint(CHOSEN)):
            raise _missing(absent, fields, "or use ChatDataHandler, which knows the usual formats")
        row = self._row(fields)
        if not row.keys().isdisjoint(TURN_COLUMNS):
            self._note([name for name in TURN_COLUMNS if row.pop(name, None)])
        return self._example(row, fields)

    def chat(self, fields: Mapping[str, Any]) -> Example:
        return self._example(self._row(fields), fields)

    def _row(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """The filled columns under the handler's names, once those that any kind of row may have are dealt with."""
        row = self._filled(fields)
        if self._mapping:
            self.mapped.update(column for column in self._mapping.values() if column in fields)
            others = [name for name in row if name not in self._mapping.values()]
            self._note([name for name in others if name in self._replaced])
            renamed = {name: row[column] for name, column in self._mapping.items() if column in row}
            row = {name: row[name] for name in others if name not in self._replaced} | renamed
        if not MEDIA.isdisjoint(row):
            raise _unsupported(min(MEDIA.intersection(row)), "the row has")
        if not WEIGHT_KEYS.isdisjoint(row):
            for name in sorted(WEIGHT_KEYS.intersection(row)):
                if not _is_trained(name, value := row.pop(name)):
                    raise Dropped(f"its {name} is {value}")
        return row

    def _filled(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if name not in self._ignored and _is_filled(name, value)}

    def _note(self, names: Collection[str], prefix: str = "") -> None:
        for name in names:
            if len(self.unread) < MAX_UNREAD:
                self.unread[f"{prefix}{name!s:.60}".encode(errors="replace").decode()] = None

    def _example(self, row: dict[str, Any], fields: Mapping[str, Any]) -> Example:
        if NOT_IN_PLAIN_ROWS.isdisjoint(row) and type(row.get("instruction")) is type(row.get("output")) is str:
            # Plain Alpaca rows are the commonest, and looking for everything else would add a third to their time.
            conversation = from_alpaca({name: row.pop(name, None) for name in PLAIN_ROW})
            self._note(row)
            return Example(conversation)
        if not UNSUPPORTED_COLUMNS.isdisjoint(row):
            raise _unsupported(min(UNSUPPORTED_COLUMNS.intersection(row)), "the row has")
        is_preference = self._take_preference(row)
        chosen = _take(row, CHOSEN) if is_preference else None
        if is_preference and isinstance(row.get("input"), dict):  # OpenAI puts the messages and tools there
            row |= self._filled(row.pop("input"))
        shared = {"system": _take(row, SYSTEM), "tools": _take(row, TOOLS), "history": row.pop("history", None)}
        reasoning = _take_reasoning(row)

        raw, has_prompt_column = None, row.keys().isdisjoint(TURN_COLUMNS)
        if _is_whole_conversation(chosen):  # any other column only repeats its prompt
            turns, chosen = chosen, None
        else:
            turns = _take_turns(row)
        if turns is not None:
            prompt, answer = from_row(shared | {"messages": self._messages(turns)}), chosen
            _refuse_lost_text(row, prompt)
            if chosen is not None:
                prompt = prompt.without_answer()
            elif prompt.messages[-1].role != "assistant":
                answer = _take_answer(row)
        elif is_preference and row.keys().isdisjoint((*QUESTION, *DETAILS)):
            raise _missing(["instruction"], fields, "or, if each answer starts with the prompt, give that a column")
        else:
            is_plain = "prompt" in row and row.keys().isdisjoint(QUESTION[:-1]) and not any(shared.values())
            question = _take_question(row, fields, self._mapping)
            prompt = from_row(shared | {"instruction": question})
            if (answer := _take_answer(row) if chosen is None else chosen) is None:
                raise _no_column("output", ANSWER, fields, self._mapping)
            if is_plain and reasoning is None and not isinstance(answer, list | dict):
                raw = question, as_text(answer, "completion")

        messages = prompt.messages
        if answer is not None:
            answers = self._answers(answer)
            # In TRL's prompt and completion, the answers inside the prompt are context.
            is_context = turns and (has_prompt_column or isinstance(answer, list))
            messages = (*(_as_context(messages) if is_context else messages), *answers)
        elif len(messages) == 1 and messages[0].role == "assistant":
            fix = "add the user's message; for pre-training, put it under `text` and use TextDataHandler"
            raise InputError("the row has an answer and no question", fix=fix)
        if reasoning is not None:
            messages = (*messages[:-1], _with_reasoning(messages[-1], as_text(reasoning, "reasoning").strip()))
        if is_preference:  # only the reply to the last question was judged
            last = max((number for number, message in enumerate(messages) if message.role == "user"), default=0)
            messages = (*_as_context(messages[:last]), *messages[last:])
        self._note(row)
        if not all(message.trained for message in messages) and not any(map(_is_supervised, messages)):
            raise Dropped("all of its answers are marked as not to be trained")
        return Example(Conversation(messages, prompt.tools), raw)

    def _take_preference(self, row: dict[str, Any]) -> bool:
        """Whether this is a DPO or KTO row. What is left of it is the answer that was preferred."""
        labels = {name: loss_weight(name, row[name]) for name in LABEL if name in row}
        labels = {name: weight for name, weight in labels.items() if weight in (0, 1)}  # others are class labels
        if not (names := [*(name for name in (*CHOSEN, *REJECTED) if name in row), *labels]):
            return False
        if self._preference == "error":
            raise InputError(
                f"this is preference data ({', '.join(names)}), which holds answers that must not be learnt",
                fix="set `preference: chosen` on the handler to train on the good answers only; "
                f"if the column means something else, set `ignore_columns: [{', '.join(names)}]`",
            )
        for name, weight in labels.items():
            if not weight:
                raise Dropped(f"its {name} marks the answer as bad")
        for name in (*labels, *REJECTED):
            row.pop(name, None)
        return True

    def _answers(self, answer: Any) -> tuple[Message, ...]:
        turns = [answer] if isinstance(answer, dict) else answer
        if isinstance(turns, list) and all(map(_role, turns)):
            return from_messages(self._messages(turns)).messages
        return (parse_answer(as_text(answer, "output")),)

    def _messages(self, turns: Any) -> Any:
        """The turns without their ignored keys. What is malformed is left for `from_messages` to refuse."""
        turns = loads(turns) if isinstance(turns, str) and turns.lstrip().startswith("[") else turns
        if not isinstance(turns, list | tuple):
            return turns
        messages = []
        for number, turn in enumerate(turns, 1):
            if not isinstance(turn, dict) or (turn.keys() in PLAIN_MESSAGE and list not in map(type, turn.values())):
                messages.append(turn)
                continue
            try:
                messages += map(self._message, _unpaired(turn))
            except InputError as error:
                raise InputError(f"message {number}: {error.cause}", fix=error.fix) from None
        return messages

    def _message(self, turn: dict[str, Any]) -> dict[str, Any]:
        turn = {key: value for key, value in turn.items() if key not in self._ignored}
        rest, role = self._filled(turn), _role(turn)
        if refused := (MEDIA | UNSUPPORTED_KEYS).intersection(rest):
            raise _unsupported(min(refused), "it has")
        for key in sorted(SWITCH_KEYS.intersection(rest)):
            if _is_trained(key, rest.pop(key)) and role != "assistant":
                cause = f"its {key} asks for a {role} message to be trained, and only the assistant's can be"
                raise InputError(cause, fix=f"correct it, or set `ignore_columns: [{key}]`")
        if role == "assistant" and any(loss_weight(key, rest[key]) == 0 for key in LABEL if key in rest):
            fix = "write `weight: 0` for an answer that must not be learnt, or set `ignore_columns: [label, kto_tag]`"
            raise InputError("its label may mark the answer as bad", fix=fix)
        content, _, _ = (_take(rest, keys) for keys in (CONTENT_KEYS, REASONING_KEYS, CALL_KEYS))
        if role != "tool" and isinstance(content, list):
            for part in content:
                self._check_part(part)
        # A template gets the name in a tool's result from the call that it answers.
        used = (*ROLE_KEYS, "tool_call_id", "name") if role == "tool" else ROLE_KEYS
        self._note([key for key in rest if key not in used], "messages.")
        return turn

    def _check_part(self, part: Any) -> None:
        if isinstance(part, dict) and part.get("type") not in (None, "tool_call"):
            rest = [key for key in self._filled(part) if key not in ("type", *PART_KEYS)]
            if switches := SWITCH_KEYS.intersection(rest):
                raise _unsupported(min(switches), "a part of its content has")
            self._note(rest, "messages.content.")


def _is_filled(name: str, value: Any) -> bool:
    """False for what JSON, a spreadsheet and pandas write for an absent value."""
    if isinstance(value, str):
        return bool(value) and not (value in ("[]", "{}") and name in LISTS_IN_CELLS)
    if isinstance(value, list | tuple | dict):
        return bool(value)
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def _take(row: dict[str, Any], names: tuple[str, ...]) -> Any:
    """The value under any of these names, which must agree."""
    found = None
    for name in names:
        if name in row:
            if found is None:
                found = name, row[name]
            elif row[name] != found[1]:
                raise _ambiguous(found[0], name)
            del row[name]
    return found and found[1]


def _is_whole_conversation(answer: Any) -> bool:
    return isinstance(answer, list) and len(answer) > 1 and _role(answer[0]) in ("system", "user")


def _take_turns(row: dict[str, Any]) -> Any:
    """The row's messages, or None if it has a question instead."""
    for name in (*TURN_COLUMNS, *QUESTION):
        if name in row and (name in TURN_COLUMNS or isinstance(row[name], list)):
            return row.pop(name)
    return None


def _refuse_lost_text(row: dict[str, Any], conversation: Conversation) -> None:
    """Beside messages, a question or a context has no place in the prompt. A copy of a message is fine."""
    for name in (*QUESTION, *DETAILS):
        text = row.get(name)
        if isinstance(text, str) and not any(text.strip() in message.content for message in conversation.messages):
            fix = f"put it in a message, or set `ignore_columns: [{name}]`"
            raise InputError(f"the row has messages, and its {name} is in none of them", fix=fix)


def _take_question(row: dict[str, Any], fields: Mapping[str, Any], mapping: Mapping[str, str]) -> str:
    first, *others = [name for name in QUESTION if name in row] or [""]
    texts = [as_text(row.pop(name), name) for name in (first, *DETAILS) if name in row]
    for name in others:
        # Some data sets keep a formatted copy of the question. It stays in the row, to be named as unread.
        if texts[0] not in as_text(row[name], name):
            raise _ambiguous(first, name)
    if not texts:
        raise _no_column("instruction", (*QUESTION, *TURN_COLUMNS), fields, mapping)
    return "\n".join(texts)


def _take_reasoning(row: dict[str, Any]) -> Any:
    for name in REASONING_KEYS:
        if name in row and str(row[name])[:6].lower() in ("on", "off", "true", "false"):
            raise _unsupported(name, f"the row has the switch `{row[name]}` under")
    return _take(row, REASONING_KEYS)


def _take_answer(row: dict[str, Any]) -> Any:
    return row.pop("output") if "output" in row else _take(row, ANSWER)


def _is_trained(key: str, value: Any) -> bool:
    if (weight := loss_weight(key, value)) not in (0, 1):
        fix = f"use 0 or 1; if {key} means something else, set `ignore_columns: [{key}]`"
        raise InputError(f"{key} is {reprlib.repr(value)}, and only weights of 0 and 1 are supported", fix=fix)
    return weight == 1


def _role(turn: Any) -> str | None:
    speaker = isinstance(turn, dict) and (turn.get("role") or turn.get("from"))
    return ROLES.get(speaker.strip().lower(), speaker) if isinstance(speaker, str) else None


def _unpaired(turn: dict[str, Any]) -> list[dict[str, Any]]:
    """The messages of a `{human, assistant}` pair, whose other keys go to the answer. A message stays as it is."""
    if _role(turn) or not (keys := [key for key in PAIR_KEYS if turn.get(key) not in (None, "")]):
        return [turn]
    if keys[-1] not in PAIR_KEYS[-2:]:  # an empty answer stays, to be refused
        keys += [key for key in PAIR_KEYS[-2:] if turn.get(key) == ""][:1]
    messages = [{"role": {"input": "user", "output": "assistant"}.get(key, key), "content": turn[key]} for key in keys]
    return [*messages[:-1], {key: value for key, value in turn.items() if key not in PAIR_KEYS} | messages[-1]]


def _is_supervised(message: Message) -> bool:
    return message.role == "assistant" and message.trained


def _as_context(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    return tuple(message._replace(trained=False) if message.role == "assistant" else message for message in messages)


def _with_reasoning(message: Message, reasoning: str) -> Message:
    if message.role != "assistant" or message.reasoning not in ("", reasoning):
        cause = "the row has a reasoning column, but its last message is not an answer without reasoning"
        raise InputError(cause, fix="remove one of the two, or list the column in `ignore_columns`")
    return message if message.reasoning else message._replace(reasoning=reasoning, tagged_content="")


def _unsupported(name: str, subject: str) -> InputError:
    cause = "which a text model cannot be trained on" if name in MEDIA else "which is not supported in training data"
    return InputError(f"{subject} {name}, {cause}", fix=f"to train without it, set `ignore_columns: [{name}]`")


def _ambiguous(first: str, second: str) -> InputError:
    fix = f"list the one to leave out in `ignore_columns`, as in `ignore_columns: [{second}]`"
    if first in QUESTION:
        fix += f"; to put both in the prompt, set `columns: {{instruction: {first}, input: {second}}}`"
    return InputError(f"{first} and {second} are two names for one thing, and they differ", fix=fix)


def _no_column(name: str, names: tuple[str, ...], fields: Mapping[str, Any], mapping: Mapping[str, str]) -> InputError:
    if empty := [column for known in names if (column := mapping.get(known, known)) in fields]:
        return InputError(f"{empty[0]} is empty", fix=f"give every row its {empty[0]}")
    if fields.keys() == {"text"}:
        return InputError("the row is plain text, with no question and answer", fix="use TextDataHandler")
    if name == "instruction" and any(
        isinstance(value, list) and value and _role(value[0]) for value in fields.values()
    ):
        return _missing(["messages"], fields)
    parts = {"instruction": (*QUESTION, *DETAILS), "output": ANSWER}
    absent = [part for part, known in parts.items() if not any(mapping.get(each, each) in fields for each in known)]
    return _missing(absent or [name], fields)


def _guess(names: list[str], fields: Mapping[str, Any]) -> list[str]:
    """The column that each of these parts may be in. One with another known meaning is never offered."""
    if names == ["messages"]:
        return [name for name, value in fields.items() if isinstance(value, list) and value and _role(value[0])][:1]
    texts = [name for name, value in fields.items() if isinstance(value, str) and name != "id"]
    synonyms = {"instruction": QUESTION, "output": ANSWER}
    known = {name: column for name in names for column in texts if column in synonyms.get(name, ())}
    free = [column for column in texts if column not in CHAT_COLUMNS or names == ["text"]]
    longest = sorted(free, key=lambda column: -len(fields[column]))[: len(names) - len(known)]
    in_order = (column for column in free if column in longest)
    return [known.get(name) or next(in_order, "NAME") for name in names]


def _missing(names: list[str], fields: Mapping[str, Any], alternative: str = "") -> InputError:
    """The fix shows the `columns` to write."""
    guess = ", ".join(f"{name}: {column}" for name, column in zip(names, _guess(names, fields), strict=True))
    fix = f"say which column is which, as in `columns: {{{guess}}}`" + (f", {alternative}" if alternative else "")
    if names != ["messages"] and len(fields) < 4 and any(isinstance(value, list) for value in fields.values()):
        fix += "; if the rows are a list under one key, set `field` to that key"
    found = ", ".join(map(str, fields)) or "an empty row"
    return InputError(f"there is no column {names[0]}, only {found:.200}", fix=fix)
