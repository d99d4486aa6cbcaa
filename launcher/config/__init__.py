"""YAML files and overrides become one frozen, typed Config."""

from launcher.config.load import load_config
from launcher.config.mindformers import UNSUPPORTED_DECODING
from launcher.config.schema import Config
from launcher.config.secrets import without_secrets
from launcher.config.sections.generation import GenerationConfig
from launcher.config.validation import parse_section

__all__ = ["UNSUPPORTED_DECODING", "Config", "GenerationConfig", "load_config", "parse_section", "without_secrets"]
