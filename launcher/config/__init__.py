"""YAML files and overrides become one frozen, typed Config."""

from launcher.config.load import load_config
from launcher.config.schema import Config
from launcher.config.sections.generation import GenerationConfig
from launcher.config.validation import parse_section

__all__ = ["Config", "GenerationConfig", "load_config", "parse_section"]
