"""The former name of `checks`, until its callers have moved."""

from launcher.data.checks import find_problems

__all__ = ["find_problems"]
