"""Where a job keeps its record, and what the record says to someone watching."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.config import Config
from launcher.errors import InputError
from launcher.files import read_json

VERSION = 1
Record = dict[str, Any]


@dataclass(frozen=True)
class Status:
    finished: bool
    """The output is complete and in place."""
    done: int
    """Rows or steps, over all workers and attempts."""
    total: int | None
    failed: int


def results_file(config: Config) -> Path:
    return Path(config.save_file or Path(config.output_dir) / "results.jsonl").expanduser().resolve()


def job_folder(config: Config) -> Path:
    """Predictions keep theirs beside the result file, so that runs with the same `save_file` meet there."""
    if config.run_mode == "predict":
        results = results_file(config)
        return results.with_name(f".{results.name}.job")
    mode = "finetune" if config.run_mode == "train" else config.run_mode
    return Path(config.output_dir).expanduser().resolve() / f".{mode}.job"


def read_record(folder: Path) -> Record | None:
    path = folder / "job.json"
    if not path.exists():
        return None
    try:
        record = read_json(path)
    except InputError as error:
        raise InputError(error.cause, error.where, f"remove {folder} to start the job afresh") from None
    if record.get("version") != VERSION:
        cause = f"this record has version {record.get('version')}, and this release reads version {VERSION}"
        raise InputError(cause, path, f"upgrade mindlaunch, or remove {folder} to start the job afresh")
    return record


def read_status(config: Config) -> Status | None:
    """How far the job at this config's output has come, or None before it has begun."""
    folder = job_folder(config)
    record = read_record(folder)
    if record is None:
        return None
    if (summary := record["summary"]) is not None:
        return Status(True, summary.get("done", 0), summary.get("done"), summary.get("failed", 0))
    reports = []
    for path in folder.glob(f"work/progress-*-of-{record['workers']}.json"):
        with suppress(InputError):  # the job may finish, and clear its work away, while we read
            reports.append(read_json(path))
    done, failed = (sum(report[name] for report in reports) for name in ("done", "failed"))
    return Status(False, done, next((report["total"] for report in reports if report["total"]), None), failed)
