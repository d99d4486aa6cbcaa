"""`predict_data` as a stream of prompts: one, a list, or the rows of a file."""

import os
import sqlite3
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from launcher.chat import conversation
from launcher.chat.conversation import Conversation
from launcher.config import Config
from launcher.data.prompts import KNOWN_COLUMNS, SETTING_COLUMNS, is_blank, read_row
from launcher.data.readers.chunks import COLUMNS
from launcher.data.records import ReadOptions, Record, count_records, is_data_file, read_chunks
from launcher.errors import InputError, JobError, suggest
from launcher.files import user_path

OPTIONS = ReadOptions(columns=COLUMNS | KNOWN_COLUMNS)
USABLE_WITHIN = 1000
AS_A_PROMPT = "if this is a prompt, write it as a list of one: predict_data: ['...']"


class Prompt(NamedTuple):
    number: int
    """Its place in the input, from 0."""
    where: str
    columns: dict[str, Any]
    """The row as it was written, but for its id."""
    id: str | int | None = None
    """The row's own id, if it has one."""
    content: str | Conversation | list[int] = ""
    settings: Mapping[str, Any] = {}
    error: InputError | None = None
    """Why the row cannot be answered. It names no place."""


def prompt_file(config: Config) -> Path | None:
    """The file that `predict_data` names, or None if it holds the prompts themselves."""
    given, where = config.predict_data, config.where("predict_data")
    if not given or (isinstance(given, str) and given.isspace()):
        raise InputError("there is no prompt", where, "give --predict_data a prompt or a file of prompts")
    if not isinstance(given, str):
        for item in given:
            if isinstance(item, str) and is_data_file(item) and os.path.isfile(item):  # noqa: PTH113
                raise InputError(f"the list names the file {item}", where, "give one file, not inside a list")
        return None
    if "\n" in given:
        return None
    # os.path, unlike pathlib, says no to a text that is too long for a name.
    path, words = user_path(given), given.split()
    if os.path.isfile(path) or (os.path.exists(path) and ("/" in given or is_data_file(path))):  # noqa: PTH110, PTH113
        return path
    is_rooted = given.startswith(("/", "./", "../", "~/")) and len(words) == 1 and (path.suffix or "/" in given[1:])
    is_misspelt = len(words) == 1 and "/" in given and path.suffix and os.path.isdir(path.parent)  # noqa: PTH112
    if is_rooted or is_misspelt or (is_data_file(given) and (len(words) <= 2 or "/" in words[0])):
        nearest = None
        with suppress(OSError, ValueError):
            nearest = suggest(path.name, [other.name for other in path.parent.iterdir()])
        raise InputError(f"there is no file {given}", where, f"{nearest or 'check the path;'} {AS_A_PROMPT}")
    return None


class Prompts:
    """A job's prompts. Making one refuses an input that is missing or holds no usable row near its top."""

    def __init__(self, config: Config) -> None:
        self.file = prompt_file(config)
        self._listed = [] if self.file else _listed(config.predict_data)
        self._stamp = self._take_stamp()
        with closing(self.read()) as prompts:
            first = next(prompts, None)
            if first is None:
                raise InputError("there are no prompts in it", self.file, "write one prompt in each row")
            if first.error and all(prompt.error for prompt in islice(prompts, USABLE_WITHIN - 1)):
                place = self.file.with_name(first.where) if self.file else first.where
                raise InputError(first.error.cause, place, first.error.fix)
        self.setting_columns = sorted(SETTING_COLUMNS.intersection(first.columns))
        """Those of the first row. A column such as temperature may have been meant as data."""

    def count(self) -> int:
        """It reads the whole file, and so finds one that is broken further down."""
        return count_records(self.file, OPTIONS) if self.file else len(self._listed)

    def read(self, wanted: Callable[[int], bool] = lambda number: True) -> Generator[Prompt, None, None]:
        """The prompts whose numbers are wanted. The others are read only for their ids."""
        # A result names its row without the folder, so that it is the same wherever the job ran.
        folder = str(self.file).removesuffix(self.file.name) if self.file else ""
        with closing(_Ids()) as ids:
            for number, record in enumerate(self._records()):
                columns, own_id, problem = record.fields, None, record.error
                try:
                    own_id = _id(columns.get("id"))
                    ids.add(own_id, number)
                except InputError as error:
                    problem = error
                if wanted(number):
                    kept = {name: value for name, value in columns.items() if name != "id"}
                    if kept.keys() == {"text"}:
                        kept = {"prompt": kept["text"]}
                    yield _prompt(Prompt(number, record.where.removeprefix(folder), kept, own_id), problem)

    def _records(self) -> Iterator[Record]:
        if not self.file:
            yield from self._listed
            return
        for chunk in read_chunks(self.file, OPTIONS):
            if self._take_stamp() != self._stamp:
                raise JobError(f"{self.file} changed while the job was reading it; the answers so far are kept")
            yield from chunk

    def _take_stamp(self) -> tuple[int, int] | None:
        status = self.file.stat() if self.file else None
        return status and (status.st_size, status.st_mtime_ns)


class _Ids:
    """The ids so far, in a temporary database on disk, so that memory does not grow with the file."""

    def __init__(self) -> None:
        self.database: sqlite3.Connection | None = None

    def add(self, own_id: str | int | None, number: int) -> None:
        if own_id is None and self.database is None:
            return  # row numbers alone cannot repeat
        key = str(number if own_id is None else own_id)
        try:
            if self.database is None:
                self.database = sqlite3.connect("")
                self.database.execute("create table ids (id text primary key) without rowid")
                self.database.executemany("insert into ids values (?)", zip(map(str, range(number))))
            self.database.execute("insert into ids values (?)", (key,))
        except sqlite3.IntegrityError:
            cause = f"the id {key!r:.60} is that of an earlier row"
            raise InputError(cause, fix="give every row an id of its own") from None
        except sqlite3.OperationalError as error:
            raise JobError(f"cannot keep the ids in a temporary file ({error}): make room, or set TMPDIR") from None

    def close(self) -> None:
        if self.database:
            self.database.close()


def _listed(given: Any) -> list[Record]:
    if isinstance(given, str) or all(isinstance(item, Mapping) and "role" in item for item in given):
        given = [given if isinstance(given, str) else list(given)]
    return [
        Record(
            dict(item) if isinstance(item, Mapping) else {"prompt": item},
            f"predict_data.{number}" if len(given) > 1 else "predict_data",
        )
        for number, item in enumerate(given)
    ]


def _prompt(row: Prompt, problem: InputError | None) -> Prompt:
    if problem is None:
        try:
            return Prompt(*row[:4], *read_row(row.columns)[:2])
        except InputError as error:
            problem = error
    return row._replace(error=InputError(problem.cause, fix=problem.fix))


def _id(value: Any) -> str | int | None:
    if type(value) is int:
        return value
    if is_blank(value):
        return None
    if isinstance(value, str):
        return conversation.as_text(value, "id")
    # pandas makes floats of a column of integers with a gap. Past 2**53, digits may already have been lost.
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    raise InputError(f"an id must be text or a whole number, not {value!r:.60}")
