"""`run_mode: preprocess`: training data as Parquet or as Megatron's .bin and .idx."""

import atexit
import gc
import logging
import os
import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from launcher.config import Config
from launcher.data.handlers import Part
from launcher.data.parts import load_part, part_maker, saved_parts
from launcher.data.pipeline import Pipeline
from launcher.data.plan import Plan
from launcher.data.readers.chunks import CHUNK_BYTES
from launcher.data.source import KEY, Files, Loaded, open_source
from launcher.data.writers import write_megatron, write_parquet
from launcher.errors import InputError
from launcher.files import write_json
from launcher.machine import available_memory, usable_cores
from launcher.progress import progress
from launcher.store.identity import TOKENIZER_KEYS, Job, model_files, settings_of
from launcher.store.output import Output, Summary, claim
from launcher.tokenizer.preload import load_alongside
from launcher.vocab.encoder import BULK_CHARACTERS, Encoder
from launcher.workers import Worker

log = logging.getLogger(__name__)

FILES = {"parquet": ("train.parquet",), "megatron": ("train.bin", "train.idx")}
REJECTS, SUMMARY, SUMMARY_VERSION = "rejects.jsonl", "summary.json", 1
MEMORY_PER_PROCESS = 600 << 20
MEGABYTE = 1_000_000
# Where the files are is no part of a job, since their contents are.
PLACES = ("path", "data_files", "data_dir", "dataset_dir", "dataset_path", "cache_dir", "token")


def run(config: Config) -> None:
    worker = Worker.from_environment()
    if worker.is_scheduler:
        return
    config = worker.take_resources(config)
    plan = Plan.of(config, preprocessing=True)
    source = open_source(plan.loader)
    with claim(config, describe_plan(plan, source), worker) as output:
        if output.summary is not None:
            log.info("this job has finished already")
        else:
            _work(_load(Plan.of(output.config, preprocessing=True), source), output)
    if summary := output.summary:
        log.info("%s\nwritten to %s", summary["text"], output.job.outputs[-1])
        if summary["left_out"]:
            log.warning("%d rows gave no sample: see %s", summary["left_out"], output.job.outputs[0])


def describe(config: Config) -> Job:
    plan = Plan.of(config, preprocessing=True)
    return describe_plan(plan, open_source(plan.loader))


def describe_plan(plan: Plan, source: Files | Loaded) -> Job:
    config = plan.config
    settings = settings_of(config, [*TOKENIZER_KEYS, KEY, "preprocess.format", "seed", "model.model_config.seq_length"])
    settings = {
        name: value for name, value in settings.items() if name.removeprefix(f"{KEY}.").split(".")[0] not in PLACES
    }
    settings |= {"the data's format": source.options.format, "input_sliced_sig": plan.model_shifts}
    files = {f"data file {number}": path for number, path in enumerate(source.paths, 1)}
    files |= {f"handler file {number}": path for number, path in enumerate(plan.own_files, 1)}
    # The data comes last, so whoever finds it finds the rest.
    names = (REJECTS, SUMMARY, *FILES[config.preprocess.format])
    outputs = tuple(Path(config.output_dir) / name for name in names)
    return Job(outputs, settings, files | model_files(config, weights=False), summary_keys=("left_out", "text"))


def _load(plan: Plan, source: Files | Loaded) -> Pipeline:
    """Loading leaves a great many objects and no garbage, so the collector is kept off them, now and at exit."""
    if not plan.own_files:  # a file that the user's code left open is flushed only when it is collected
        atexit.register(gc.freeze)
    gc.disable()
    try:
        if source.size > BULK_CHARACTERS and plan.folder and not plan.config.use_legacy:
            load_alongside(plan.folder, lambda: plan.tokenizer)
        return Pipeline(plan, source)
    finally:
        gc.enable()


def _work(pipeline: Pipeline, output: Output) -> None:
    worker, drafts = output.worker, output.work / "drafts"
    if pipeline.plan.whole_documents and not pipeline.plan.sample_limit and pipeline.make.handler.seq_length:
        log.info("seq_length is not used: documents stay whole, and Megatron's loader cuts them into rows")
    if pipeline.plan.loader.shuffle:
        log.info("data_loader.shuffle is for training and is not used: the `shuffle` handler mixes the written rows")
    if done := len(saved_parts(output.work)):
        log.info("resuming: %d parts are done already", done)
    try:
        with part_maker(pipeline.make, output.work, _processes(pipeline)) as make_parts:
            share = islice(enumerate(pipeline.chunks()), worker.rank, None, worker.count)
            parts = _with_progress(make_parts(share), pipeline, output)
            if worker.count == 1:
                _write(pipeline, parts, drafts)  # while the processes go on with later chunks
            else:
                deque(parts, maxlen=0)

        def gather() -> Summary:
            if worker.count > 1:
                _write(pipeline, map(load_part, saved_parts(output.work)), drafts)
            return _publish(pipeline, drafts, output.job.outputs)

        output.finish(gather)
    except InputError as error:
        # Fixing the input makes another job, which this one's parts would stand in the way of.
        if worker.count == 1 and not isinstance(error.__context__, OSError):
            shutil.rmtree(output.work)
        raise


def _processes(pipeline: Pipeline) -> int:
    chunks = pipeline.source.size // CHUNK_BYTES + 1
    fitting = min(usable_cores(), chunks, available_memory() // MEMORY_PER_PROCESS)
    return pipeline.plan.config.preprocess.processes or max(fitting, 1)


def _with_progress(made: Iterable[tuple[Path, int | None]], pipeline: Pipeline, output: Output) -> Iterator[Part]:
    """The bar counts megabytes of the source, or rows where a handler such as `shuffle` reads ahead."""
    total = None if pipeline.plan.on_records else -(-pipeline.source.size // MEGABYTE)
    rows = shown = 0
    with progress("Preparing MB" if total else "Preparing rows", total) as bar:
        for path, reached in made:
            part = load_part(path)
            rows += part.tally.read
            step = (rows if reached is None else reached // MEGABYTE) - shown
            shown += step
            bar.advance(step, note=f"{rows:,} rows" if total else "")
            output.report(rows, None)
            yield part


def _write(pipeline: Pipeline, parts: Iterable[Part], folder: Path) -> None:
    plan = pipeline.plan
    folder.mkdir(exist_ok=True)
    with (folder / REJECTS).open("wb") as rejects:
        samples = pipeline.samples(parts, rejects)
        paths = [folder / name for name in FILES[plan.config.preprocess.format]]
        if plan.whole_documents:
            write_megatron(paths[0], paths[1], samples, Encoder(plan.tokenizer).size)
        else:
            write_parquet(paths[0], pipeline.batches(samples), plan.layout)
    write_json(folder / SUMMARY, {"version": SUMMARY_VERSION, **pipeline.tally.to_dict()})


def _publish(pipeline: Pipeline, drafts: Path, outputs: tuple[Path, ...]) -> Summary:
    for path in outputs:
        with (drafts / path.name).open("rb") as file:
            os.fsync(file.fileno())
    for path in outputs:
        (drafts / path.name).replace(path)
    tally = pipeline.tally
    return {"done": tally.read, "failed": 0, "left_out": tally.read - tally.kept, "text": str(tally)}
