"""Training rows for a running program. They are made in this process, since forking one that trains is not safe."""

import logging
import mmap
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from launcher.config import Config
from launcher.data.pipeline import Pipeline
from launcher.data.plan import Plan
from launcher.data.prepared import prepared_batches, samples_in
from launcher.data.rows import labels_of
from launcher.data.samples import Ids, Samples
from launcher.data.source import open_source
from launcher.errors import InputError
from launcher.files import atomic
from launcher.progress import progress
from launcher.vocab.library import import_transformers

log = logging.getLogger(__name__)

REJECTS = "train_rejects.jsonl"


def build_dataset(config: Config) -> Any:
    """The training rows as a `datasets.Dataset`. They are mapped from a temporary file, not held in memory."""
    import_transformers()
    from datasets import Dataset
    from datasets.table import InMemoryTable

    # Without a fingerprint, `datasets` would hash every row to make one.
    return Dataset(InMemoryTable(build_table(Plan.of(config))), fingerprint=uuid.uuid4().hex)


def build_table(plan: Plan) -> Any:
    source = open_source(plan.loader)
    if not plan.loader.tokenizing:
        return _mapped(prepared_batches(plan, source))
    pipeline = Pipeline(plan, source)
    return _run(pipeline, lambda samples: _mapped(pipeline.batches(samples)))


def build_samples(config: Config) -> Sequence[tuple[Ids, Ids]]:
    """Each sample's input ids and its labels, shifted once, for a trainer that needs neither padding nor packing."""
    return [pair for row in build_sample_rows(config) for pair in row]


def build_sample_rows(config: Config) -> list[list[tuple[Ids, Ids]]]:
    """The same, by the row that each sample is in, since a batch's size counts rows."""
    plan = Plan.of(config)
    source = open_source(plan.loader)
    if plan.loader.tokenizing:
        return _run(Pipeline(plan, source), lambda stream: [row for samples in stream for row in _rows(samples)])
    batches = prepared_batches(plan, source)
    return [row for batch in batches for row in samples_in(batch, shifted=not plan.model_shifts)]


def _rows(samples: Samples) -> Iterator[list[tuple[Ids, Ids]]]:
    cuts = np.cumsum(samples.lengths)[:-1]
    pairs = zip(np.split(samples.ids, cuts), np.split(labels_of(samples), cuts), strict=True)
    return ([pair for pair in islice(pairs, count) if len(pair[0]) > 1] for count in samples.per_row)


def _run(pipeline: Pipeline, collect: Callable[[Iterator[Samples]], Any]) -> Any:
    with tempfile.TemporaryFile() as rejects, progress("Preparing rows") as bar:

        def parts() -> Iterator[Any]:
            for part in map(pipeline.make, pipeline.chunks()):
                bar.advance(part.tally.read)
                yield part

        result = collect(pipeline.samples(parts(), rejects))
        log.info("%s", pipeline.tally)
        _keep_rejects(rejects, pipeline)
    return result


def _keep_rejects(rejects: IO[bytes], pipeline: Pipeline) -> None:
    """A run with none removes an earlier run's, which would pass for its own, unless they are its data."""
    path = Path(pipeline.plan.config.output_dir) / REJECTS
    try:
        if rejects.tell():
            rejects.seek(0)
            with atomic(path) as draft, draft.open("wb") as file:
                shutil.copyfileobj(rejects, file)
            log.warning("%d rows gave no sample: see %s", pipeline.tally.read - pipeline.tally.kept, path)
        elif path.is_file() and path.resolve() not in map(Path.resolve, pipeline.source.paths):
            path.unlink(missing_ok=True)  # every worker does this
    except OSError as error:
        raise InputError(f"cannot be written: {error.strerror}", path, "choose another output_dir") from None


def _mapped(batches: Iterable[Any]) -> Any:
    """A table whose file has no name, and so goes with the table."""
    batches = iter(batches)
    first = next(batches)
    with tempfile.TemporaryFile() as file:
        with pa.ipc.new_stream(file, first.schema) as writer:
            writer.write(first)
            for batch in batches:
                writer.write(batch)
        file.flush()
        return pa.ipc.open_stream(pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))).read_all()
