"""CSV and TSV, as spreadsheets save them: any usual separator, a title above the header, empty rows and columns."""

import csv
import logging
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from launcher.data.readers.chunks import (
    MAX_ROW_BYTES,
    Chunk,
    ParsedChunk,
    ReadOptions,
    Record,
    bad_row,
    lines_of,
    open_text,
    parse_nested,
    plain,
    position,
    refuse_repeated,
    respelt,
    runs,
)
from launcher.errors import InputError

log = logging.getLogger(__name__)

HEADER_WITHIN = 20
NO_SEPARATOR, CODE_FENCE = "\x1f", "```"
QUOTE_CELLS = 'put a cell that holds a separator, a quote or a line break in "quotes", and double the quotes inside it'


def read(path: Path, options: ReadOptions) -> Iterator[Chunk]:
    csv.field_size_limit(MAX_ROW_BYTES)
    with open_text(path) as file:
        lines = lines_of(file, path)
        top = list(islice(lines, HEADER_WITHIN))
        if not any(map(str.strip, top)):
            return
        start, delimiter = _find_header(top, path, options)
        if any(map(str.strip, top[:start])):
            log.info("%s: the header is on line %d, and the lines above it are taken for a title", path, start + 1)
        rows = _rows(top[start], chain(top[start + 1 :], lines), delimiter, path, start)
        for run in runs(_records(rows, options.columns)):
            yield ParsedChunk(run, position(file))


def _find_header(top: list[str], path: Path, options: ReadOptions) -> tuple[int, str]:
    """The first line that names a wanted column, else the first with any text, and the separator that splits it."""
    delimiters = options.delimiter or ("\t,;|" if ".tsv" in path.name.lower() else ",;\t|")
    wanted = set(map(plain, options.columns))

    def cells(line: str, delimiter: str) -> list[str]:
        return [name for cell in line.split(delimiter) if (name := plain(cell.replace('"', "")))]

    for number, line in enumerate(top):
        delimiter = max(delimiters, key=lambda mark: len(wanted.intersection(cells(line, mark))))
        names = cells(line, delimiter)
        # A title is narrower than its table. Below a line as wide, a wanted word among others is only data.
        is_widest = all(len(cells(above, delimiter)) < len(names) for above in top[:number])
        if wanted.intersection(names) and (is_widest or wanted.issuperset(names)):
            return number, delimiter
    number = next(number for number, line in enumerate(top) if line.strip())
    return number, max(delimiters, key=top[number].count)


def _rows(header: str, lines: Iterator[str], delimiter: str, path: Path, above: int) -> Iterator[tuple[str, list[str]]]:
    """The header shows how the file is written. With one column, nothing separates, and commas need no quotes."""
    reader = csv.reader(
        chain([header], lines),
        delimiter=delimiter if delimiter in header else NO_SEPARATOR,
        skipinitialspace=f"{delimiter} " in header,
        strict=True,
    )
    line = above + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and cells != [CODE_FENCE]:
                yield f"{path}:{line}", cells
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"a quote is misplaced or never closed ({error})", f"{path}:{line}", QUOTE_CELLS) from None


def _records(rows: Iterator[tuple[str, list[str]]], columns: frozenset[str]) -> Iterator[tuple[Record, int]]:
    where, header = next(rows, ("", []))
    names = respelt(tuple(name.strip() for name in header), columns)
    refuse_repeated(names, where)
    width = max((number for number, name in enumerate(names, 1) if name), default=0)
    for where, cells in rows:
        if cells == header and len(header) > 1:
            continue
        # A row that ends early lacks its last columns, and whoever needs one says so.
        fields = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        if surplus := "".join(cells[width:]).strip():
            record = bad_row(f"the row has more cells than the header's {width}", where, QUOTE_CELLS, surplus)
        else:
            record = parse_nested(Record(fields, where))
        yield record, sum(map(len, cells))
