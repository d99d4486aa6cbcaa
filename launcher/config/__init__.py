"""YAML files and overrides become one frozen, typed Config."""

from launcher.config.schema import Config, GenerationConfig

__all__ = ["Config", "GenerationConfig"]
