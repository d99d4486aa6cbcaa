"""Turning a Document into a Config, or into every problem at once with its place and a fix."""

import reprlib
from collections.abc import Iterator, Mapping
from copy import deepcopy
from difflib import get_close_matches
from types import NoneType
from typing import Any, TypeVar

from pydantic import ValidationError

from launcher.config import mindformers
from launcher.config.document import ABSENT, Document, Key, dotted, lookup, walk
from launcher.config.interpolation import interpolate
from launcher.config.keys import choices, fields, is_section, sections, types_at
from launcher.config.schema import Config
from launcher.config.sections.base import Section
from launcher.errors import MOST_REPORTED, InputError, raise_together, suggest

S = TypeVar("S", bound=Section)
LORA_NAMES = {"r": "rank", "lora_rank": "rank", "lora_alpha": "alpha", "lora_dropout": "dropout"}
"""What PEFT and MindFormers call the keys of `lora`."""
EXPECTED = {
    "bool": "True or False",
    "int": "a whole number",
    "float": "a number",
    "string_type": "text",
    "tuple_type": "a list, such as [a, b]",
    "dict_type": "keys and values under it",
    "model_": "keys and values under it",
}


def build_config(document: Document) -> Config:
    given, problems = interpolate(document)
    for key, value in list(walk(given)):
        if value is None and _null_means_default(key):
            del lookup(given, key[:-1])[key[-1]]
        elif isinstance(value, bool) and _takes_only_numbers(key):  # pydantic would read True as 1
            problems[key] = InputError(f"expected a number, not {value}", document.where(key))
    values = deepcopy(given)
    values.setdefault("use_legacy", any(lookup(values, key) is not ABSENT for key in mindformers.LEGACY_SIGNS))
    moved = _adopt_generation_keys(values, document, problems)
    ascend_only = _set_aside_mindformers_keys(values, document, problems)
    config = _validate(Config, values, document, problems, moved)
    return config.loaded_from(document, given, ascend_only)


def parse_section(section: type[S], values: Mapping[str, Any]) -> S:
    """One section from keyword arguments or a row of data, with the messages that a file would get."""
    return _validate(section, dict(values), Document(dict(values)), {}, {})


def _null_means_default(key: Key) -> bool:
    if kinds := types_at(key):
        return isinstance(key[-1], str) and {NoneType, Any}.isdisjoint(kinds)
    return len(key) == 1 and key[0] in mindformers.KEYS[""]


def _takes_only_numbers(key: Key) -> bool:
    kinds = types_at(key)
    return not {int, float}.isdisjoint(kinds) and {bool, str}.isdisjoint(kinds)


def _adopt_generation_keys(
    values: dict[str, Any], document: Document, problems: dict[Key, InputError]
) -> dict[Key, Key]:
    """Gather the decoding settings that legacy configs keep in model_config. Returns where each was written."""
    legacy, generation = lookup(values, ("model", "model_config")), values.get("generation_config", {})
    if not isinstance(generation, dict):
        return {}
    moved: dict[Key, Key] = {}
    for old, name in mindformers.GENERATION_IN_MODEL.items():
        if isinstance(legacy, dict) and (value := legacy.pop(old, None)) is not None and name not in generation:
            values.setdefault("generation_config", generation)[name] = value
            moved["generation_config", name] = ("model", "model_config", old)
    for name, neutral in mindformers.UNSUPPORTED_GENERATION.items():
        if generation.pop(name, None) not in (None, neutral):
            key = ("generation_config", name)
            problems[key] = InputError(f"only {neutral} is supported", document.where(key), "remove this key")
    return moved


def _set_aside_mindformers_keys(
    values: dict[str, Any], document: Document, problems: dict[Key, InputError]
) -> list[str]:
    """Check and remove the keys that only MindFormers reads. Returns their names."""
    names: list[str] = []
    for section in sorted(mindformers.KEYS, key=len, reverse=True):
        key: Key = tuple(section.split(".")) if section else ()
        entries, known = lookup(values, key), mindformers.KEYS[section]
        is_ours = any(map(is_section, types_at(key)))
        if not isinstance(entries, dict):
            if not is_ours and entries not in (ABSENT, None):
                problems[key] = InputError(f"expected {EXPECTED['dict_type']}", document.where(key))
        elif is_ours:
            theirs = [name for name in entries if name in known and not types_at((*key, name))]
            names = [dotted((*key, name)) for name in theirs if entries.pop(name) is not None] + names
        else:
            for name in [name for name in entries if name not in known][: MOST_REPORTED + 1]:
                problems[*key, name] = _unknown(Config, (*key, name), document)
    return names


def _validate(
    section: type[S], values: dict[str, Any], document: Document, problems: dict[Key, InputError], moved: dict[Key, Key]
) -> S:
    try:
        result = section.model_validate(values)
    except ValidationError as failure:
        for error in failure.errors(include_url=False):
            key = _key_of(error, values)
            if key not in problems and len(problems) <= MOST_REPORTED:
                problems[key] = _explain(error, section, key, moved.get(key, key), document)
    order = {key: number for number, (key, _) in enumerate(walk(document.tree))} if problems else {}
    raise_together([problems[key] for key in sorted(problems, key=lambda key: order.get(key, len(order)))])
    return result


def _key_of(error: Mapping[str, Any], values: dict[str, Any]) -> Key:
    """Pydantic's location also names the member of each union that it tried."""
    key: Key = ()
    for part in error["loc"]:
        if lookup(values, (*key, part)) is not ABSENT:
            key += (part,)
    if error["type"].startswith("union_tag"):
        return (*key, "type")
    return (*key, error["loc"][-1]) if error["type"] == "missing" else key


def _explain(error: Mapping[str, Any], root: type[Section], key: Key, written: Key, document: Document) -> InputError:
    kind, where = error["type"], document.where(written)
    if kind == "extra_forbidden":
        return _unknown(root, key, document)
    if kind in ("missing", "union_tag_not_found"):
        return InputError("this key is required", where, "add it")
    if kind in ("too_short", "string_too_short") and error["ctx"]["min_length"] == 1:
        return InputError("must not be empty", where)
    if kind == "value_error":
        raised = error["ctx"]["error"]
        return InputError(getattr(raised, "cause", str(raised)), where, getattr(raised, "fix", None))
    # The value as written, so that no secret from the environment is printed.
    value = lookup(document.tree, written)
    found = "" if value is ABSENT else f", not {reprlib.repr(value)}"
    kinds = types_at(key, root)
    if choices(kinds):
        allowed = list(dict.fromkeys(map(str, choices(kinds) + [True, False] * (bool in kinds))))
        return InputError(f"expected one of {', '.join(allowed)}{found}", where, suggest(str(value)[:100], allowed))
    expected = next((words for start, words in EXPECTED.items() if kind.startswith(start)), None)
    cause = f"expected {expected}" if expected else error["msg"].replace("Input should", "must")
    needs_quotes = kind == "string_type" and isinstance(value, dict | list)
    return InputError(cause + found, where, "put quotes around the text" if needs_quotes else None)


def _unknown(root: type[Section], key: Key, document: Document) -> InputError:
    name, where = str(key[-1])[:100], document.where(key)
    if dotted(key) in mindformers.REFUSED:
        return InputError("not supported", where, mindformers.REFUSED[dotted(key)])
    if key[0] == "lora" and name in LORA_NAMES:
        return InputError("unknown key", where, f"here it is lora.{LORA_NAMES[name]}")
    beside = {known for kind in filter(is_section, types_at(key[:-1], root)) for known in fields(kind)}
    if name in beside:
        return InputError("unknown key for an item of this type", where, "move it to the item that it is meant for")
    if root is Config:
        beside |= mindformers.KEYS.get(dotted(key[:-1]), set())
    if name == "base_config":
        return InputError("only the top of a file can name a base", where, "give --config again to add a file")
    if homes := sorted({own for own in _own_keys(root) if f".{own}".endswith(f".{name}")}, key=len):
        return InputError("unknown key here", where, f"it belongs at {' or '.join(homes[:2])}, each dot a level")
    near = {own.rpartition(".")[2]: own for own in _own_keys(root) if own.count(".") == 1 and len(key) == 1}
    near |= {known: known for known in sorted(beside | ({"base_config"} if len(key) == 1 else set()))}
    if nearest := get_close_matches(name.lower(), near, n=1, cutoff=0.7):
        return InputError("unknown key", where, f"did you mean {near[nearest[0]]}?")
    return InputError("unknown key", where, "remove it; docs/config-reference.md lists the keys")


def _own_keys(root: type[Section]) -> Iterator[str]:
    return (dotted((*key, name)) for key, section in sections(root) for name in fields(section))
