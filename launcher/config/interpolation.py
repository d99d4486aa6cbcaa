"""`${other.key}` and `${oc.env:NAME}`, by OmegaConf, everywhere but in prompts, templates and shell commands."""

import re
from copy import deepcopy
from typing import Any

from launcher.config.document import Document, Key, lookup, walk
from launcher.config.keys import PROMPT_KEYS, TOKEN_KEYS, typed
from launcher.config.scalars import Unquoted
from launcher.errors import InputError

LITERAL_KEYS = PROMPT_KEYS | TOKEN_KEYS
LITERAL_KEYS |= {"chat_template", "chat_template_kwargs", "setup", "json_schema", "regex", "choices"}
MAX_REFERENCES = 500
MAX_WRITTEN = 50_000
MAX_CHAIN = 8
MAX_CHARACTERS = 20_000
LITERALLY = r"write \${ for the characters themselves"
PENDING = "???"  # OmegaConf's mark for a value that is still to come


def interpolate(document: Document, *, to_save: bool = False) -> tuple[dict[str, Any], dict[Key, InputError]]:
    """The resolved tree and the keys that failed. One to save leaves what depends on the environment as written."""
    tree = deepcopy(document.tree)
    written = {key: text for key, text in walk(tree) if _has_reference(text) and LITERAL_KEYS.isdisjoint(key)}
    if sum(text.count("${") for text in written.values()) > MAX_REFERENCES:
        raise InputError(f"more than {MAX_REFERENCES} ${{...}} references", document.where(max(written, key=len)))
    if sum(map(len, written.values())) > MAX_WRITTEN:  # OmegaConf's parser is slow
        where = document.where(max(written, key=lambda key: len(written[key])))
        raise InputError(
            f"the values that hold ${{...}} come to more than {MAX_WRITTEN:,} characters", where, LITERALLY
        )
    if not written:
        return tree, {}

    from omegaconf import OmegaConf
    from omegaconf.errors import InterpolationToMissingValueError, MissingMandatoryValue, OmegaConfBaseException

    # References are resolved one at a time and measured, so that none can multiply the others without bound.
    scope = OmegaConf.create(_escaped(tree))
    for key in written:
        _store(scope, key, PENDING)
    waiting = [key for key, text in written.items() if not (to_save and "oc." in text)]
    problems = {}
    for key in waiting * MAX_CHAIN:
        if key not in waiting:
            continue
        try:
            value = _store(scope, key, written[key])[key[-1]]
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            elif isinstance(value, str) and re.fullmatch(r"\$\{oc\.env:.*\}", written[key]):
                value = typed(Unquoted(value), key)
            if len(str(value)) > MAX_CHARACTERS:
                raise InputError(f"expands to more than {MAX_CHARACTERS:,} characters")
        except (InterpolationToMissingValueError, MissingMandatoryValue):
            _store(scope, key, PENDING)
            continue
        except (OmegaConfBaseException, InputError, RecursionError) as error:
            problems[key] = _explain(error, document, key)
            value = ""
        waiting.remove(key)
        _store(scope, key, _escaped(value))
        lookup(tree, key[:-1])[key[-1]] = _escaped(value) if to_save else value
    for key in waiting:
        cause = f"its references go round in a circle, or through more than {MAX_CHAIN} keys"
        problems[key] = InputError(cause, document.where(key), "give one of them a value")
    return tree, problems


def _has_reference(value: Any) -> bool:
    return isinstance(value, str) and "${" in value


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _escaped(child) for name, child in value.items()}
    if isinstance(value, list):
        return [_escaped(child) for child in value]
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", value) if _has_reference(value) else value


def _store(scope: Any, key: Key, value: Any) -> Any:
    """Set a key and return its container. OmegaConf's own paths cannot spell a name that holds a dot."""
    for part in key[:-1]:
        scope = scope[part]
    scope[key[-1]] = value
    return scope


def _explain(error: Exception, document: Document, key: Key) -> InputError:
    if unset := re.search(r"Environment variable '(.*?)' not found", str(error)):
        fix = f"export it, or give a default: ${{oc.env:{unset[1]},VALUE}}"
        return InputError(f"the environment variable {unset[1]} is not set", document.where(key), fix)
    fix = f"a reference reads ${{other.key}} or ${{oc.env:NAME}}; {LITERALLY}"
    return InputError(f"cannot be resolved: {str(error).splitlines()[0][:200]}", document.where(key), fix)
