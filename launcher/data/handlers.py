"""The handlers that turn a chunk of records into samples, and account for each record that gives none."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from launcher.chat.conversation import Conversation, as_text, from_alpaca, from_row
from launcher.config.sections.handlers import TextHandler
from launcher.data import exact_json
from launcher.data.plan import Plan
from launcher.data.records import Record
from launcher.data.samples import Flags, Ids, Samples
from launcher.data.source import KEY
from launcher.data.steps import Dropped, OwnFunction
from launcher.data.tally import Tally
from launcher.errors import InputError, suggest
from launcher.vocab.encoder import Encoder

ROWS_AT_A_TIME = 1024
Sample = tuple[Ids, Flags]


@dataclass
class Part:
    """What came of one chunk."""

    samples: Samples
    tally: Tally = field(default_factory=Tally)
    rejects: list[str] = field(default_factory=list)
    """A line of JSON for each row that gave no sample."""
    columns: list[str] = field(default_factory=list)
    """Those of the mapped columns that some row had."""
    lengths: list[int] = field(default_factory=list)
    """Of the samples, before any was cut or dropped."""


class SampleMaker:
    """Its encoder is made on first use, so each forked process gets threads of its own."""

    column_names: tuple[str, ...]

    def __init__(self, plan: Plan) -> None:
        assert plan.loader.tokenizing
        self.plan, self.handler = plan, plan.loader.tokenizing
        for name in self.handler.columns.keys() - self.column_names:
            fix = suggest(name, self.column_names) or "write the handler's name first: `output: answer`"
            raise InputError(f"columns maps {name}, which is none of {', '.join(self.column_names)}", KEY, fix)
        self.own = [OwnFunction(step) for step in plan.in_workers]
        self.tokenizer, self.limit = plan.tokenizer, plan.sample_limit

    def __call__(self, records: Iterable[Record]) -> Part:
        for function in self.own:
            records = function(records)
        records = list(records)
        part = Part(Samples.join([]), Tally(read=len(records)))
        part.columns = [name for name in self.handler.columns.values() if any(name in row.fields for row in records)]
        kept: list[Sample] = []
        for start in range(0, len(records), ROWS_AT_A_TIME):
            batch = records[start : start + ROWS_AT_A_TIME]
            parsed = [record.error or self._parse_mapped(record.fields) for record in batch]
            encoded = iter(self.encode([item for item in parsed if not isinstance(item, InputError)]))
            for record, item in zip(batch, parsed, strict=True):
                made = item if isinstance(item, InputError) else next(encoded)
                made = made if isinstance(made, InputError) else self._fit(made, part)
                if isinstance(made, InputError):
                    self._reject(record, made, part)
                else:
                    part.tally.kept += 1
                    kept += made
        if kept:
            ids, supervised = zip(*kept, strict=True)
            part.samples = Samples.of(np.concatenate(ids), np.concatenate(supervised), np.fromiter(map(len, ids), int))
        return part

    def parse(self, row: dict[str, Any]) -> Any:
        raise NotImplementedError

    def encode(self, items: list[Any]) -> Iterable[Any]:
        """For each item, a list of samples or an InputError."""
        raise NotImplementedError

    def _parse_mapped(self, row: dict[str, Any]) -> Any:
        if mapping := self.handler.columns:
            others = {
                name: value for name, value in row.items() if name not in mapping and name not in mapping.values()
            }
            row = others | {name: row[column] for name, column in mapping.items() if column in row}
        try:
            return self.parse(row)
        except InputError as error:
            return error

    def _fit(self, samples: list[Sample], part: Part) -> list[Sample] | InputError:
        """A row's samples under the `too_long` policy. Nothing is ever added to a cut one."""
        lengths = [len(ids) for ids, _ in samples]
        part.lengths += lengths
        if not (limit := self.limit) or max(lengths) <= limit:
            return samples
        cause = f"it has {max(lengths):,} tokens, and a row holds {limit:,}"
        if self.handler.too_long == "error":
            return InputError(cause, fix="raise seq_length, or set too_long to cut or drop")
        if self.handler.too_long == "drop":
            return Dropped(cause)
        if self.handler.too_long == "split":
            part.tally.split += 1
            return [piece for sample in samples for piece in _split(sample, limit)]
        if cut := [(ids[:limit], supervised[:limit]) for ids, supervised in samples if supervised[1:limit].any()]:
            part.tally.cut += 1
            return cut
        return Dropped(f"{cause}, which the prompt alone fills")

    def _reject(self, record: Record, reason: InputError, part: Part) -> None:
        if isinstance(reason, Dropped):
            part.tally.dropped += 1
        elif self.plan.skips_bad_rows:
            part.tally.malformed += 1
        else:
            fix = f"{reason.fix or 'fix the row'}; or set on_error: skip to leave such rows out"
            raise InputError(reason.cause, record.where, fix)
        entry = {"where": record.where, "reason": reason.cause}
        try:
            line = exact_json.dumps(entry | {"row": record.fields})
        except TypeError:  # the user's own handler may have made anything of the row
            line = exact_json.dumps({name: ascii(text) for name, text in entry.items()})
        part.rejects.append(line.decode())


class ChatMaker(SampleMaker):
    column_names: tuple[str, ...] = ("messages", "conversations", "tools", "system")

    def parse(self, row: dict[str, Any]) -> Conversation:
        return from_row(row)

    def encode(self, items: list[Any]) -> Iterable[Any]:
        return self._format.training_samples(items)

    @cached_property
    def _format(self) -> Any:
        from launcher.chat.format import ChatFormat
        from launcher.vocab.special import stop_ids

        return ChatFormat(self.tokenizer, self.plan.config, stop_ids(self.plan.folder, self.tokenizer))


class AlpacaMaker(ChatMaker):
    column_names = ("instruction", "input", "output", "system", "history", "tools")

    def parse(self, row: dict[str, Any]) -> Conversation:
        if "instruction" not in row or "output" not in row:
            raise _missing("output" if "instruction" in row else "instruction", row)
        conversation = from_alpaca(row)
        if conversation.messages[-1].role != "assistant":
            raise InputError("output is empty", fix="give every row its answer")
        return conversation


class TextMaker(SampleMaker):
    column_names = ("text",)

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        assert isinstance(self.handler, TextHandler)
        token = self.handler.eod_token
        self.end_id = self.tokenizer.get_vocab().get(token) if token else self.tokenizer.eos_token_id
        if self.end_id is None:
            cause = f"the tokenizer has no token {token}" if token else "the tokenizer has no end token"
            raise InputError(cause, f"{KEY}.handler", "set eod_token to the token that ends a document")

    def parse(self, row: dict[str, Any]) -> str:
        if "text" not in row:
            raise _missing("text", row)
        if row["text"] is None:
            raise InputError("text is null", fix="give every row its text")
        # What the readers give is valid Unicode already, and checking it again would copy the whole corpus.
        text = row["text"] if type(row["text"]) is str and not self.plan.own_files else as_text(row["text"], "text")
        if not text or text.isspace():
            raise Dropped("it has no text")
        return text

    def encode(self, items: list[Any]) -> Iterable[Any]:
        ids, offsets = self._encoder.encode_flat(items, add_special_tokens=True)
        is_open = np.diff(offsets) < 2
        is_open[~is_open] = ids[offsets[1:][~is_open] - 1] != self.end_id
        ids = np.insert(ids, offsets[1:][is_open], self.end_id)
        ends, supervised = (offsets[1:] + np.cumsum(is_open)).tolist(), np.ones(len(ids), np.bool_)
        spans = map(slice, [0, *ends], ends)
        return ([(ids[span], supervised[span])] for span in spans)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.tokenizer)


def sample_maker(plan: Plan) -> SampleMaker:
    assert plan.loader.tokenizing
    makers = {"TextDataHandler": TextMaker, "ChatDataHandler": ChatMaker}
    return makers.get(plan.loader.tokenizing.type, AlpacaMaker)(plan)


def _split(sample: Sample, limit: int) -> list[Sample]:
    ids, supervised = sample
    cuts = list(range(limit, len(ids), limit))
    if cuts and cuts[-1] == len(ids) - 1:  # one token alone has no label
        cuts[-1] -= 1
    return [(ids[span], supervised[span]) for span in map(slice, [0, *cuts], [*cuts, len(ids)])]


def _missing(name: str, row: dict[str, Any]) -> InputError:
    fix = f"name the column that holds it on the handler, as in `columns: {{{name}: its_name}}`"
    if len(row) < 4 and name != "output" and any(isinstance(value, list) for value in row.values()):
        fix += ", use ChatDataHandler for messages, or set `field` to the key that holds the rows"
    return InputError(f"there is no column {name}, only {', '.join(map(str, row)) or 'an empty row':.200}", fix=fix)
