"""The errors that users see. Any other exception that reaches them is a bug."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

MOST_REPORTED = 30


class InputError(ValueError):
    """Something the user gave is wrong: where it is, what is wrong and how to fix it. Exit status 2."""

    def __init__(self, cause: str, where: object = None, fix: str | None = None) -> None:
        super().__init__(cause, where, fix)
        self.cause, self.where, self.fix = cause, where, fix

    def __str__(self) -> str:
        place = f"{self.where}: " if self.where else ""
        return f"{place}{self.cause}" + (f"\n  fix: {self.fix}" if self.fix else "")


class JobError(RuntimeError):
    """The input was fine, but the job or some of its rows failed. Exit status 1."""


def raise_together(problems: Sequence[InputError]) -> None:
    """Report every problem in one error, so that the user can fix them all at once."""
    if len(problems) == 1:
        raise problems[0]
    if len(problems) > MOST_REPORTED:
        raise InputError("\n- ".join(["many problems", *map(str, problems[:MOST_REPORTED]), "and more"]))
    if problems:
        raise InputError("\n- ".join([f"{len(problems)} problems", *map(str, problems)]))


def suggest(word: str, known: Iterable[str]) -> str | None:
    """A fix that names the known word nearest to a misspelt one, if any is near."""
    spellings = {name.lower(): name for name in known}
    nearest = get_close_matches(word.lower(), spellings, n=1)
    return f"did you mean {spellings[nearest[0]]}?" if nearest else None
