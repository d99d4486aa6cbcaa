"""OmegaConf's `${other.key}` and `${oc.env:NAME}`, everywhere but in prompts, templates and shell commands."""

import re
from copy import deepcopy
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import InterpolationToMissingValueError, MissingMandatoryValue, OmegaConfBaseException

from launcher.config.document import Document, Key, lookup, map_values, walk
from launcher.config.keys import is_literal, typed
from launcher.config.scalars import Unquoted
from launcher.config.secrets import is_secret
from launcher.config.sections.base import Section
from launcher.errors import InputError

MAX_CHAIN = 8
MAX_CHARACTERS = 100_000
LITERALLY = r"write \${ for the characters themselves"
PENDING = "???"  # OmegaConf's mark for a value that is still to come


def interpolate(
    root: type[Section], document: Document, *, to_save: bool = False
) -> tuple[dict[str, Any], dict[Key, InputError]]:
    """The resolved tree, and the keys that failed. With `to_save`, what depends on the environment stays as written."""
    tree = deepcopy(document.tree)
    written = {key: text for key, text in walk(tree) if isinstance(text, str) and "${" in text and not is_literal(key)}
    if not written:
        return tree, {}
    characters = 0

    def count(key: Key, value: Any) -> None:
        nonlocal characters
        if (characters := characters + len(str(value))) > MAX_CHARACTERS:
            cause = f"the values that hold ${{...}} come to more than {MAX_CHARACTERS:,} characters"
            raise InputError(cause, document.where(key), LITERALLY)

    for key, text in written.items():
        count(key, text)
    # References are resolved one at a time, so that each failure has its own key and none can grow without bound.
    scope = OmegaConf.create(map_values(_escaped, tree))
    for key in written:
        _store(scope, key, PENDING)
    waiting = {key: text for key, text in written.items() if not (to_save and "oc." in text)}
    problems = {}
    for _ in range(MAX_CHAIN):
        for key, text in list(waiting.items()):
            try:
                value = _store(scope, key, text)[key[-1]]
                if OmegaConf.is_config(value):
                    value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            except (InterpolationToMissingValueError, MissingMandatoryValue):
                _store(scope, key, PENDING)
                continue
            except (OmegaConfBaseException, RecursionError) as error:
                problems[key], value = _explain(error, document, key), ""
            count(key, value)
            value = map_values(lambda item: str(item) if isinstance(item, str) else item, value)
            if isinstance(value, str) and re.fullmatch(r"\$\{oc\.env:.*\}", text):
                value = typed(root, key, Unquoted(value))
            del waiting[key]
            _store(scope, key, map_values(_escaped, value))
            lookup(tree, key[:-1])[key[-1]] = map_values(_escaped_references, value) if to_save else value
    for key in waiting:
        cause = f"its references form a cycle, or a chain of more than {MAX_CHAIN} keys"
        problems[key] = InputError(cause, document.where(key), "give one of them a value")
    return tree, problems


def _escaped_references(value: Any) -> Any:
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _escaped(value: Any) -> Any:
    """Text that OmegaConf reads back as it is."""
    return f"\\{value}" if isinstance(value, str) and value.lstrip("\\") == PENDING else _escaped_references(value)


def _store(scope: Any, key: Key, value: Any) -> Any:
    """Set a key and return its container."""
    for part in key[:-1]:
        scope = scope[part]
    scope[key[-1]] = value
    return scope


def _explain(error: Exception, document: Document, key: Key) -> InputError:
    if unset := re.search(r"Environment variable '(.*?)' not found", str(error)):
        fix = f"export it, or give a default: ${{oc.env:{unset[1]},VALUE}}"
        return InputError(f"the environment variable {unset[1]} is not set", document.where(key), fix)
    detail = "" if is_secret(key) else f": {str(error).splitlines()[0][:200]}"
    fix = f"a reference reads ${{other.key}} or ${{oc.env:NAME}}; {LITERALLY}"
    return InputError(f"cannot be resolved{detail}", document.where(key), fix)
