"""Every model family. The CPU, Ascend and the GGUF writer all read this table."""

from importlib import import_module
from pkgutil import iter_modules

from launcher.models import families
from launcher.models.family import Family, Target

FAMILIES: dict[str, Family] = {
    value.model_type: value
    for module in iter_modules(families.__path__, f"{families.__name__}.")
    for value in vars(import_module(module.name)).values()
    if isinstance(value, Family)
}
"""Each Family that a file in `families` defines, by `model_type`."""


def families_for(target: Target) -> list[Family]:
    return [family for family in FAMILIES.values() if family.supports(target)]
