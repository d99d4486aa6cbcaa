"""What the typed sections say about each key, and giving written values those types."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from os import PathLike, fspath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from launcher.config.document import Key, dotted
from launcher.config.scalars import Unquoted, guess
from launcher.config.schema import Config
from launcher.config.sections.base import Section
from launcher.config.yaml_text import MAX_DEPTH, TOO_DEEP
from launcher.errors import InputError

PROMPT_KEYS = {"predict_data", "system_prompt", "prompt_template"}
TOKEN_KEYS = {"stop_strings", "allowed_special_tokens"}


@cache
def fields(section: type[Section]) -> dict[str, FieldInfo]:
    return {info.alias or name: info for name, info in section.model_fields.items()}


def alternatives(annotation: Any) -> list[Any]:
    """The types that an annotation allows."""
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [kind for member in get_args(annotation) for kind in alternatives(member)]
    return [annotation]


def is_section(kind: Any) -> bool:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, Section)


def types_at(key: Key, root: type[Section] = Config) -> list[Any]:
    """The types that a key may have. There are none for a key that only MindFormers knows, or nobody."""
    kinds: list[Any] = [root]
    for part in key:
        kinds = [inner for kind in kinds for inner in _types_under(kind, part)]
    return kinds


def _types_under(kind: Any, part: str | int) -> list[Any]:
    if is_section(kind):
        return alternatives(fields(kind)[part].annotation) if part in fields(kind) else []
    if get_origin(kind) is dict:
        return alternatives(get_args(kind)[1])
    if get_origin(kind) in (tuple, list) and str(part).isdigit():
        return alternatives(get_args(kind)[0])
    return []


def sections(section: type[Section] = Config, key: Key = ()) -> Iterator[tuple[Key, type[Section]]]:
    """Every section under its key, where a list's items have the index 0."""
    yield key, section
    for name in fields(section):
        for inner in ((name,), (name, 0)):
            for kind in filter(is_section, types_at(inner, section)):
                yield from sections(kind, key + inner)


def choices(kinds: Sequence[Any]) -> list[Any]:
    return [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]


def typed(value: Any, key: Key = ()) -> Any:
    """Plain data from written values and from Python's."""
    if len(key) > MAX_DEPTH:
        raise InputError(TOO_DEEP, key[0])
    if isinstance(value, Section):
        return typed(value.model_dump(by_alias=True, exclude_unset=True), key)
    if isinstance(value, Mapping):
        return {str(name): typed(child, (*key, name)) for name, child in value.items()}
    if isinstance(value, list | tuple):
        return [typed(child, (*key, index)) for index, child in enumerate(value)]
    if isinstance(value, str):
        return _typed_text(value, key)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    if isinstance(value, PathLike):
        return fspath(value)
    if not isinstance(value, int | float | None):
        raise InputError(f"expected text, a number, a list or a mapping, not {type(value).__name__}", dotted(key))
    return value


def _typed_text(written: str, key: Key) -> Any:
    kinds = types_at(key) + types_at((*key, 0))  # a list may be written as its only item
    text, may_be_text = str(written), not kinds or str in kinds or Any in kinds
    if may_be_text and not isinstance(written, Unquoted):
        return text
    value = guess(text)
    if key[0] in PROMPT_KEYS and (len(key) <= 2 or key[-1] == "content"):
        return None if text in ("", "~", "null") else text
    for choice in choices(kinds):
        if str(choice).lower() == text.lower():
            return choice
    is_text = str in kinds and bool not in kinds
    is_null = value is None and (NoneType in kinds or text.lower() != "none")
    return text if is_text and not is_null else value
