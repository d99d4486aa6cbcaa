"""Every model family. The CPU, Ascend and the GGUF writer all read this table."""

from importlib import import_module

from launcher.models.family import Family, Target

_MODULES = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "glm4",
    "glm4_moe",
    "deepseek_v3",
)
FAMILIES: dict[str, Family] = {name: import_module(f"launcher.models.families.{name}").FAMILY for name in _MODULES}
"""By `model_type`, which is also the name of the family's file."""


def families_for(target: Target) -> list[Family]:
    return [family for family in FAMILIES.values() if family.supports(target)]
