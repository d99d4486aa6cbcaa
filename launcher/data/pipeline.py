"""The way from a source to rows, which online and offline share. They differ only in who turns chunks into parts.

chunks() -> make(chunk) -> samples(parts) -> batches(samples)
"""

import logging
import pickle
from collections.abc import Iterable, Iterator
from typing import IO, Any

from launcher.config.sections.handlers import OwnHandler, PackingHandler, ShuffleHandler, SliceHandler
from launcher.data import packing
from launcher.data.handlers import Part, sample_maker
from launcher.data.plan import Plan
from launcher.data.readers.chunks import ParsedChunk, runs
from launcher.data.records import Chunk, Record
from launcher.data.rows import lay_out
from launcher.data.samples import Samples
from launcher.data.source import KEY, Files, Loaded
from launcher.data.steps import OwnFunction, choose
from launcher.data.tally import Tally
from launcher.errors import InputError

log = logging.getLogger(__name__)


def chosen_chunks(plan: Plan, source: Files | Loaded) -> Iterator[Chunk]:
    """The source's chunks, after the handlers that must see all its records in order."""
    if not plan.on_records:
        return source.chunks()
    records: Iterable[Record] = (record for chunk in source.chunks() for record in chunk)
    for step in plan.on_records:
        if isinstance(step, OwnHandler):
            records = OwnFunction(step)(records)
        elif isinstance(step, SliceHandler | ShuffleHandler):
            records = choose(records, step, plan.config.seed, counts=lambda record: record.error is None)
    return (ParsedChunk(run, None) for run in runs((record, len(pickle.dumps(record))) for record in records))


class Pipeline:
    def __init__(self, plan: Plan, source: Files | Loaded) -> None:
        self.plan, self.source = plan, source
        self.make = sample_maker(plan)
        self.tally = Tally()
        self._first_reject: str | None = None
        self._columns: set[str] = set()
        self._crowded_rows = 0

    def chunks(self) -> Iterator[Chunk]:
        return chosen_chunks(self.plan, self.source)

    def samples(self, parts: Iterable[Part], rejects: IO[bytes]) -> Iterator[Samples]:
        """The parts' samples through the remaining handlers. `tally` is complete once they have all come."""
        stream = self._opened(parts, rejects)
        for step in self.plan.on_samples:
            if isinstance(step, PackingHandler):
                stream = self._packed(stream)
            elif isinstance(step, SliceHandler | ShuffleHandler):
                rows = choose((row for samples in stream for row in samples.batches(1)), step, self.plan.config.seed)
                stream = map(Samples.join, runs((row, row.ids.nbytes) for row in rows))
        for samples in stream:
            if len(samples):
                tokens, supervised = len(samples.ids), int(samples.supervised.sum())
                self.tally.add(
                    Tally(rows=len(samples), samples=len(samples.lengths), tokens=tokens, supervised_tokens=supervised)
                )
                yield samples
        self._check_outcome()

    def batches(self, stream: Iterable[Samples]) -> Iterator[Any]:
        """Training rows, as Arrow record batches."""
        layout = self.plan.layout
        for samples in stream:
            self.tally.places += len(samples) * layout.width if layout.is_padded else len(samples.ids)
            for batch in samples.batches(layout.rows_per_batch):
                yield lay_out(batch, layout)

    def _opened(self, parts: Iterable[Part], rejects: IO[bytes]) -> Iterator[Samples]:
        for part in parts:
            self.tally.add(part.tally)
            self._columns.update(part.columns)
            self._first_reject = self._first_reject or next(iter(part.rejects), None)
            rejects.writelines(f"{line}\n".encode() for line in part.rejects)
            yield part.samples

    def _packed(self, stream: Iterable[Samples]) -> Iterator[Samples]:
        # The last place in actual_seq_len is kept for the padding.
        width, most = self.plan.seq_length, self.plan.loader.boundary_width - 1
        for samples in (packing.flow if self.plan.strategy == "truncate" else packing.pack)(stream, width, most):
            self._crowded_rows += int((samples.per_row == most).sum())
            yield samples

    def _check_outcome(self) -> None:
        if self.tally.read and (absent := [c for c in self.make.handler.columns.values() if c not in self._columns]):
            raise InputError(f"no row has the column {absent[0]}", f"{KEY}.handler", "fix `columns`")
        if not self.tally.read:
            raise InputError("the data has no rows", next(iter(self.source.paths), KEY), "check the files and `take`")
        if not self.tally.rows:
            first = f". The first: {self._first_reject:.300}" if self._first_reject else ""
            raise InputError(f"none of the {self.tally.read:,} rows read is left to train on{first}", KEY)
        if self._crowded_rows:
            log.warning(
                "%d rows hold as many samples as actual_seq_len can: raise compressed_eod_mask_length to fill them",
                self._crowded_rows,
            )
