"""Where a job keeps its record, and what the record says to someone watching."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError, field_validator

from launcher.config import Config
from launcher.errors import InputError
from launcher.files import read_json, real_output

VERSION = 1
Summary = dict[str, Any]
COUNTS = ("done", "failed", "cut", "tokens", "left_out")


class Record(BaseModel):
    """job.json, which docs/batch-jobs.md describes."""

    version: int
    parts: dict[str, str]
    digests: dict[str, str]
    date: str
    workers: int
    outputs: list[Annotated[str, Field(pattern=r"^\.*[^./][^/]*$")]]
    """Bare names, since a job that replaces this one removes them."""
    sizes: dict[str, int] | None
    summary: Summary | None

    @field_validator("summary")
    @classmethod
    def _check_counts(cls, summary: Summary | None) -> Summary | None:
        if summary and not all(isinstance(summary.get(key, 0), int) for key in COUNTS):
            raise ValueError("a count is not a whole number")
        return summary


class Report(BaseModel):
    """How far one worker has come."""

    done: int
    total: int | None
    failed: int


@dataclass(frozen=True)
class Status:
    finished: bool
    """The output is complete and in place."""
    done: int
    """Rows or steps, over all workers and attempts."""
    total: int | None
    failed: int


def results_file(config: Config) -> Path:
    return real_output(Path(config.save_file or Path(config.output_dir) / "results.jsonl"))


def job_folder(config: Config) -> Path:
    """Predictions keep theirs beside the result file, so that runs with the same `save_file` meet there."""
    if config.mode.reads_prompts:
        results = results_file(config)
        return results.with_name(f".{results.name}.job")
    mode = config.mode.module
    return real_output(Path(config.output_dir)) / f".{mode}.job"


def read_record(folder: Path) -> Record | None:
    path = folder / "job.json"
    if not path.exists():
        return None
    afresh = f"remove {folder} to start the job afresh"
    try:
        record = read_json(path)
    except InputError as error:
        raise InputError(error.cause, error.where, afresh) from None
    if record.get("version") != VERSION:
        cause = f"this record has version {record.get('version')}, and this release reads version {VERSION}"
        raise InputError(cause, path, f"upgrade mindlaunch, or {afresh}")
    try:
        return Record.model_validate(record)
    except ValidationError as error:
        raise InputError(f"this record is damaged at {error.errors()[0]['loc'][0]}", path, afresh) from None


def read_status(config: Config) -> Status | None:
    """How far the job at this config's output has come, or None before it has begun."""
    folder = job_folder(config)
    record = read_record(folder)
    if record is None:
        return None
    if (summary := record.summary) is not None:
        return Status(True, summary.get("done", 0), summary.get("done"), summary.get("failed", 0))
    reports = []
    for path in folder.glob(f"work/progress-*-of-{record.workers}.json"):
        with suppress(InputError, ValidationError):  # the job may finish, and clear its work away, while we read
            reports.append(Report.model_validate(read_json(path)))
    total = next((report.total for report in reports if report.total), None)
    return Status(False, sum(report.done for report in reports), total, sum(report.failed for report in reports))
