"""job.json: which job an output belongs to, and which files it wrote. docs/file-formats.md describes the format."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError, field_validator

from launcher.errors import InputError
from launcher.files import read_json, write_json

VERSION = 1
RECORD = "job.json"
COUNTS = ("done", "failed", "cut", "tokens", "left_out")
_NAME = r"\.*[^./][^/]*"

Summary = dict[str, Any]
Manifest = dict[Annotated[str, Field(pattern=f"^{_NAME}(/{_NAME})*$")], str]
"""The digest of each file, by its path below the outputs' folder. A file that is still growing has an empty digest."""


class Record(BaseModel):
    version: int = VERSION
    parts: dict[str, str]
    digests: dict[str, str]
    date: str
    workers: int
    outputs: list[Annotated[str, Field(pattern=f"^{_NAME}$")]]
    sizes: dict[str, int] | None = None
    summary: Summary | None = None
    limit: int | None = None
    """How many of the input's rows the job takes, if not all."""
    files: Manifest | None = None
    """The output files that we wrote, and so may replace. Release 0.1.0 kept no such list."""
    is_staged: bool = False
    """Whether even its growing outputs are drafts, because something else was in their place when it began."""
    previous: "Record | None" = None
    """While this job is unfinished, the finished one whose result is still in place."""
    replacing: Manifest | None = None
    """While the drafts are being moved into place, the files that they replace."""

    @field_validator("summary")
    @classmethod
    def _check_counts(cls, summary: Summary | None) -> Summary | None:
        if summary and not all(isinstance(summary.get(key, 0), int) for key in COUNTS):
            raise ValueError("a count is not a whole number")
        return summary

    @property
    def is_finished(self) -> bool:
        return self.summary is not None

    @property
    def result(self) -> "Record | None":
        """The last job that finished here."""
        return self if self.is_finished else self.previous

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD, self.model_dump())


def read_record(folder: Path) -> Record | None:
    path = folder / RECORD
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
