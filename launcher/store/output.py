"""Claiming an output: the same job resumes, a different one is refused, and two runs never write it at once.

    with claim(config, job, worker) as output:
        if output.summary is None:
            ...  # this worker's share, with `output.config`, kept in `output.work`
            output.finish(gather)

Workers meet only in the job's folder and never wait for each other's work: the last to finish gathers it.
"""

import errno
import glob
import logging
import math
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import date
from pathlib import Path

from launcher.config import Config
from launcher.errors import InputError, JobError
from launcher.files import atomic, exit_on_sigterm, real_output, write_json
from launcher.store.identity import Job, differences, fingerprint
from launcher.store.locks import Locks
from launcher.store.status import VERSION, Record, Report, Summary, job_folder, read_record
from launcher.workers import Worker

log = logging.getLogger(__name__)

SECONDS_BETWEEN_REPORTS = 2.0


def check_claim(config: Config, job: Job) -> None:
    """Refuse another job's output as `claim` would, but write nothing."""
    earlier = read_record(job_folder(config))
    parts = fingerprint(job, earlier.digests)[0] if earlier else {}
    if obstacle := _obstacle(config, job, parts, earlier):
        _in_the_way(config, job, earlier, obstacle)


@contextmanager
def claim(config: Config, job: Job, worker: Worker | None = None) -> Iterator["Output"]:
    """Hold this worker's share of the job's output while the block runs."""
    folder = job_folder(config)
    if not folder.exists():
        check_claim(config, job)  # a refusal leaves no folder behind
    with ExitStack() as stack:
        stack.enter_context(exit_on_sigterm())
        try:
            folder.mkdir(parents=True, exist_ok=True)
            locks = stack.enter_context(closing(Locks(folder / "lock")))
            with locks.turn():
                output = Output(config, job, worker or Worker(), locks)
        except OSError as error:
            raise InputError(f"cannot be written: {error.strerror}", folder.parent, "choose another output") from None
        try:
            yield output
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise JobError(
                f"{folder.parent}: {error.strerror}. Finished work is kept: make room, then run the same command again"
            ) from None
        except (KeyboardInterrupt, SystemExit):
            log.info("stopped: the same command resumes the job")
            raise


class Output:
    config: Config
    """The config to work with: it has the job's `chat_template_date`."""
    work: Path
    """The folder for unfinished work. It outlives a killed run, and goes when the job finishes."""
    summary: Summary | None
    """What `gather` returned, once the job has finished."""

    def __init__(self, config: Config, job: Job, worker: Worker, locks: Locks) -> None:
        self.job, self.worker, self._locks = job, worker, locks
        self._folder = job_folder(config)
        self._reported = -math.inf
        self.work = self._folder / "work"

        earlier = read_record(self._folder)
        parts, digests = fingerprint(job, earlier.digests if earlier else {})
        obstacle = _obstacle(config, job, parts, earlier)
        resumed = None if obstacle else earlier
        may_have_company = resumed and resumed.workers == worker.count
        if not ((may_have_company or locks.nobody_works()) and locks.take_share(worker)):
            fix = "wait for that run, stop it, or choose another output"
            raise InputError("another run is writing this output", job.outputs[0], fix)
        for path in _in_the_way(config, job, earlier, obstacle) if obstacle else []:
            _remove(path)

        self.summary = resumed.summary if resumed and all(path.exists() for path in job.outputs) else None
        day = resumed.date if resumed else config.chat_template_date or date.today().isoformat()
        self.config = config.override({"chat_template_date": day})
        self._record = Record(
            version=VERSION,
            parts=parts,
            digests=digests,
            date=day,
            workers=worker.count,
            outputs=[path.name for path in job.outputs],
            sizes=_sizes(job) if self.summary is not None else None,
            summary=self.summary,
        )
        self._save_config(replace=not resumed)
        if self._record != earlier:
            write_json(self._folder / "job.json", self._record.model_dump())
        if self.summary is None:
            self.work.mkdir(exist_ok=True)
            self._marker(worker.rank).unlink(missing_ok=True)
        else:
            _remove(self.work)

    def report(self, done: int, total: int | None, failed: int = 0, *, now: bool = False) -> bool:
        """Leave this worker's counts and the whole job's total for `status`, now and then. Says whether it did."""
        if not now and time.monotonic() - self._reported < SECONDS_BETWEEN_REPORTS:
            return False
        self._reported = time.monotonic()
        name = f"progress-{self.worker.rank}-of-{self.worker.count}.json"
        write_json(self.work / name, Report(done=done, total=total, failed=failed).model_dump())
        return True

    def finish(self, gather: Callable[[], Summary]) -> Summary | None:
        """End this worker's share. In the last worker, `gather` writes the outputs, and its summary is returned.

        `gather` writes each output atomically, and may run again after a kill. `status` shows the summary's
        `done` and `failed`.
        """
        with self._locks.turn():
            self._marker(self.worker.rank).touch()
            # Listing the folder, unlike asking for a name, gets past an NFS client's cache.
            markers = list(self.work.glob(self._marker("*").name))
            if len(markers) < self.worker.count:
                who = f"worker {self.worker.rank} of {self.worker.count}"
                log.info("%s has done its share; the last to finish writes the output", who)
                return None
            for path in (*self.job.outputs, self._folder / "job.json"):
                _remove_drafts(path)
            try:
                self.summary = gather()
            except JobError:
                for marker in markers:
                    marker.unlink()  # some work is damaged, so in the next run every worker looks at its share
                raise
            self._record.summary, self._record.sizes = self.summary, _sizes(self.job)
            write_json(self._folder / "job.json", self._record.model_dump())
            _remove(self.work)
        return self.summary

    def _save_config(self, replace: bool) -> None:
        output_dir = real_output(Path(self.config.output_dir))
        is_used = self._folder.is_relative_to(output_dir) or "output_dir" in self.config.to_dict()
        name = Path(self._folder.name[1:].removesuffix(".job")).stem
        path = (output_dir if is_used else self._folder) / f"{name}.resolved.yaml"
        if replace or not path.exists():
            _remove_drafts(path)
            with atomic(path) as draft:
                draft.write_text(self.config.to_yaml(), encoding="utf-8")

    def _marker(self, rank: int | str) -> Path:
        return self.work / f"done-{rank}-of-{self.worker.count}"


def _obstacle(config: Config, job: Job, parts: dict[str, str], earlier: Record | None) -> str | None:
    """Why the job on record cannot be taken up as this one."""
    if earlier is None:
        return "already exists, and no job on record wrote it"
    changed = differences(parts, earlier.parts)
    if config.chat_template_date not in (None, earlier.date):
        changed.append("chat_template_date")
    if changed:
        more = f" and {len(changed) - 5} more" if len(changed) > 5 else ""
        return f"belongs to a different job, which differs in {', '.join(changed[:5])}{more}"
    if earlier.sizes and any(size != earlier.sizes.get(name) for name, size in _sizes(job).items()):
        return "has been changed since its job finished"
    if earlier.summary is not None and any(key not in earlier.summary for key in job.summary_keys):
        return f"has a record, {job_folder(config) / 'job.json'}, that is damaged at summary"
    return None


def _in_the_way(config: Config, job: Job, earlier: Record | None, obstacle: str) -> list[Path]:
    """What a new job must remove, if it may. One that failed before it did any work is in nobody's way."""
    folder = job_folder(config)
    outputs = [*job.outputs, *(folder.with_name(name) for name in (earlier.outputs if earlier else []))]
    work = [path for path in folder.glob("work/*") if not path.name.startswith(("progress-", "done-", "."))]
    if not config.overwrite and (held := [path for path in (*outputs, *work) if _holds_something(path)]):
        where = held[0] if held[0] in outputs else f"the unfinished {job.outputs[0]}"
        raise InputError(obstacle, where, "choose another output, or replace this one with --overwrite True")
    for path in job.files.values():
        if any(path.resolve().is_relative_to(output.resolve()) for output in outputs):
            raise InputError("the job reads this file, and its output would replace it", path, "choose another output")
    # The record goes first: a kill must not leave it beside half of its work.
    return [folder / "job.json", folder / "work", *outputs]


def _sizes(job: Job) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in job.outputs if path.is_file()}


def _holds_something(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists() and path.stat().st_size > 0


def _remove_drafts(path: Path) -> None:
    """What `atomic` leaves when it is killed."""
    for draft in path.parent.glob(f".{glob.escape(path.name)}.*.part"):
        _remove(draft)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
