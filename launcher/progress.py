"""Progress on standard error: a bar in a terminal, and a plain line now and then in a log."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Protocol

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 15.0


class Bar(Protocol):
    def advance(self, count: int = 1, note: str = "") -> None:
        """Count finished work. A note, such as a rate or a loss, stays until the next one."""


@contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Bar]:
    """Show progress while the block runs. Programs that have not turned on our INFO messages see none."""
    if not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)):
        yield _Lines(description, total)
        return

    from rich import progress as rich
    from rich.console import Console

    columns = (
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.MofNCompleteColumn(),
        rich.TimeRemainingColumn() if total else rich.TimeElapsedColumn(),
        rich.TextColumn("{task.fields[note]}", markup=False),
    )
    # Left to itself, rich would send standard output, and so the answers, to the bar's stream.
    with rich.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as display:
        task = display.add_task(description, total=total, note="")

        class Live:
            def advance(self, count: int = 1, note: str = "") -> None:
                display.advance(task, count)
                if note:
                    display.update(task, note=note)

        yield Live()


class _Lines:
    def __init__(self, description: str, total: int | None) -> None:
        self.description, self.total = description, total
        self.done, self.note = 0, ""
        self.started = self.reported = time.monotonic()

    def advance(self, count: int = 1, note: str = "") -> None:
        self.done += count
        self.note = note or self.note
        now = time.monotonic()
        if now - self.reported >= SECONDS_BETWEEN_LINES:
            self.reported = now
            amount = f"{self.done:,}" + (f" of {self.total:,}" if self.total else "")
            seconds = now - self.started
            parts = [f"{amount} in {timedelta(seconds=round(seconds))}", self.note]
            if self.total and 0 < self.done < self.total:
                parts.insert(1, f"{timedelta(seconds=round(seconds * (self.total / self.done - 1)))} left")
            log.info("%s: %s", self.description, ", ".join(filter(None, parts)))
