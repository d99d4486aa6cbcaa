"""`run_mode: predict`: answers on standard output, or in a result file that survives any interruption."""

import io
import logging
import sys
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import closing, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import orjson

from launcher import backends
from launcher.config import Config
from launcher.errors import InputError, JobError
from launcher.files import atomic
from launcher.modes.batch.inputs import Prompt, Prompts, prompt_file
from launcher.modes.batch.results import result_of
from launcher.progress import progress
from launcher.store.identity import TOKENIZER_KEYS, Job, model_files, settings_of
from launcher.store.journal import Journal, Result, Shard, in_order, read_in_order
from launcher.store.output import Output, claim
from launcher.store.paths import results_file
from launcher.store.record import Summary
from launcher.workers import Worker

if TYPE_CHECKING:
    from launcher.llm import LLM

log = logging.getLogger(__name__)

ANSWER_KEYS = (
    *TOKENIZER_KEYS,
    "generation_config",
    "seed",
    "save_token_ids",
    "model",
    "cpu.kernels",
    "cpu.quantization",
)
MOST_BAD_ROWS_HELD = 4096


def run(config: Config) -> None:
    worker = Worker.from_environment()
    if worker.is_scheduler:
        backends.serve_as_scheduler(config)
        return
    config = worker.take_resources(config)
    width = backends.workers_per_replica(config)
    if worker.count % width:
        cause = f"{worker.count} workers cannot form replicas of {width}"
        raise InputError(cause, config.where("parallel_config.model_parallel"), f"start a multiple of {width} workers")
    shard, leads = Shard(worker.rank // width, worker.count // width), worker.rank % width == 0
    prompts = Prompts(config)
    # The other workers of a tensor-parallel replica take the same steps as its first, and keep quiet.
    with nullcontext() if leads else redirect_stdout(io.StringIO()):
        if prompts.file or config.save_file or shard.total > 1:
            _answer_to_file(config, prompts, worker, shard, leads)
        else:
            _answer_to_terminal(config, prompts)


def describe(config: Config) -> Job | None:
    """The job that one worker would save, or None if its answers would only be printed."""
    return _job(config) if prompt_file(config) or config.save_file else None


def _job(config: Config) -> Job:
    results, file = results_file(config), prompt_file(config)
    if results.exists() and not results.is_file():
        raise InputError(f"{config.save_file or results} is not a regular file", "save_file", "name a .jsonl file")
    if results.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx", ".gz"):
        raise InputError(f"results are JSON Lines, not {results.suffix}", config.where("save_file"), "name it .jsonl")
    settings, files = settings_of(config, ANSWER_KEYS), model_files(config, weights=True)
    if backends.device_of(config) == "Ascend":  # or a rehearsal's answers would pass for the cards'
        settings["the device"] = "Ascend"
    if file:
        files = files | {"the prompt file": file}
    settings = settings | {"predict_data": file.suffix.lower() if file else config.predict_data}
    return Job((results,), settings, files, summary_keys=("done", "failed", "cut", "tokens", "first_error"))


def _answer_to_terminal(config: Config, prompts: Prompts) -> None:
    from launcher.modes.chat import print_answer

    listed, llm = list(prompts.read()), _load(config)
    first = listed[0]
    is_plain = len(listed) == 1 and first.id is None and not first.settings and not _wants_rows(config)
    if is_plain and (config.generation_config.num_return_sequences or 1) == 1:
        print_answer(llm, first.content)
        return
    failed = 0
    for result in in_order(_answer(llm, listed, config)):
        _print(result.rows.splitlines(), config, many=len(listed) > 1 or b"\n" in result.rows)
        failed += result.failed
    if failed:
        raise JobError(f"{failed} of {len(listed)} prompts failed")


def _answer_to_file(config: Config, prompts: Prompts, worker: Worker, shard: Shard, leads: bool) -> None:
    results, job, total = results_file(config), _job(config), prompts.count()
    with claim(config, job, worker) as output:
        summary, was_finished = output.summary, output.summary is not None
        if not was_finished:
            with closing(Journal(output.work, shard, total)) as journal:
                _fill(journal, output, prompts, total, leads)
            summary = output.finish(lambda: _gather(output.work, output.drafts / results.name, total))
    if summary is None or (was_finished and worker.rank > 0):
        return
    if not prompts.file:
        rows = results.read_bytes().splitlines()
        _print(rows, config, many=len(rows) > 1)
    cut = f", {summary['cut']:,} answers cut at the length limit" if summary["cut"] else ""
    state = "already finished" if was_finished else "finished"
    log.info("%s: %s rows, %s tokens%s, in %s", state, f"{summary['done']:,}", f"{summary['tokens']:,}", cut, results)
    if summary["failed"]:
        raise JobError(f"{summary['failed']:,} of {total:,} rows failed; the first: {summary['first_error']}")


def _fill(journal: Journal, output: Output, prompts: Prompts, total: int, leads: bool) -> None:
    """Answer what the journal lacks."""
    left = len(journal.numbers) - journal.done
    if prompts.setting_columns:
        log.info("columns read as generation settings: %s", ", ".join(prompts.setting_columns))
    if journal.done:
        log.info("resuming: %s rows done, %s to go", f"{journal.done:,}", f"{left:,}")
    if leads:
        output.report(journal.done, total, journal.failed, now=True)
    # Tensor-parallel workers wait for all others as the model loads, those with nothing to do included.
    if not left and journal.shard.total == output.worker.count:
        return
    results = _answer(_load(output.config), prompts.read(journal.lacks), output.config)
    if not leads:
        deque(results, maxlen=0)
        return
    started, tokens, rate = time.monotonic(), 0, ""
    with progress("rows", left) as bar:
        for result in results:
            journal.append(result)
            tokens += result.tokens
            if output.report(journal.done, total, journal.failed):
                journal.sync()
                if (seconds := time.monotonic() - started) > 1:  # any sooner, most tokens are in unfinished answers
                    rate = f"{tokens / seconds:,.0f} tokens/s"
            bar.advance(1, rate)
    output.report(journal.done, total, journal.failed, now=True)
    seconds = time.monotonic() - started
    log.info("answered %s rows in %s s, at %s tokens/s", f"{left:,}", f"{seconds:,.1f}", f"{tokens / seconds:,.0f}")


def _answer(llm: "LLM", prompts: Iterable[Prompt], config: Config) -> Iterator[Result]:
    """A result for every prompt, in the order in which they finish."""
    from launcher.llm import Query

    unread, ended = iter(prompts), False
    bad: deque[Prompt] = deque()

    def queries() -> Iterator[Query]:
        nonlocal ended
        for prompt in unread:
            if not prompt.error:
                yield Query(prompt.content, id=prompt.id, settings=prompt.settings, tag=prompt)
                continue
            bad.append(prompt)
            if len(bad) == MOST_BAD_ROWS_HELD:
                return  # let the running prompts finish, or a long stretch of bad rows would fill the memory
        ended = True

    def failures() -> Iterator[Result]:
        while bad:
            yield result_of(bad.popleft(), [], config)

    while not ended:
        for query, completions in llm.complete(queries()):
            yield result_of(query.tag, completions, config)
            yield from failures()
        yield from failures()


def _gather(work: Path, results: Path, total: int) -> Summary:
    counts: Counter[str] = Counter(done=0, failed=0, cut=0, tokens=0)
    first_error = None
    with atomic(results) as draft, draft.open("wb") as file:
        for result in read_in_order(work):
            file.write(result.rows + b"\n")
            counts["done"] += 1
            counts["failed"] += result.failed
            counts["cut"] += result.cut
            counts["tokens"] += result.tokens
            if result.failed and not first_error:
                first_error = orjson.loads(result.rows.splitlines()[0])["error"]
        if counts["done"] != total:
            raise JobError(f"{work}: row {counts['done']} is not in the journal; the same command answers it again")
    return {**counts, "first_error": first_error}


def _print(rows: list[bytes], config: Config, many: bool) -> None:
    """Answers to standard output, with a blank line after each of several, and all else to standard error."""
    for line in rows:
        row = orjson.loads(line)
        if _wants_rows(config) or ("logprobs" in row and not config.save_file):
            print(line.decode(), flush=True)
            continue
        if many:
            sample = f", sample {row['sample']}" if "sample" in row else ""
            log.info("[%s%s] %.70s", row["id"], sample, " ".join(str(row.get("prompt", "")).split()))
        if row["error"]:
            log.error("%s", row["error"])
        if "reasoning" in row:
            print(row["reasoning"], file=sys.stderr, flush=True)
        print(row["text"], end="\n\n" if many else "\n", flush=True)
        if row["finish_reason"] == "length":
            log.info("the answer was cut at %d tokens, its length limit", row["completion_tokens"])


def _wants_rows(config: Config) -> bool:
    """Whether standard output is the only place for something that text alone cannot show."""
    return not config.save_file and bool(config.save_token_ids or config.generation_config.logprobs)


def _load(config: Config) -> "LLM":
    from launcher.llm import LLM

    return LLM(config)
