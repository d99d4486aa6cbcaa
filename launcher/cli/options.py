"""`--config` and the overrides, which are spelt as MindFormers' run_mindformer.py spells them."""

import argparse
import re
from collections import deque
from collections.abc import Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, NoReturn

from launcher.errors import InputError, suggest

if TYPE_CHECKING:
    from launcher.config import Config

OVERRIDES = """Any key of the config can be set here: --seed 1, --generation_config.top_k=20 or
--options a.b=c d=e. An item of a list takes its index: --train_dataset.data_loader.handler.0.seq_length 512.
--predict_data takes a prompt, several prompts or a file of them."""
OPTION = re.compile(r"--[A-Za-z_][\w.-]*(=.*)?", re.DOTALL)


class Parser(argparse.ArgumentParser):
    """Reports mistakes as InputError, and after `add_config` takes every option it does not know as an override."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.allow_abbrev = False

    def error(self, message: str) -> NoReturn:
        choice = re.search(r"invalid choice: '(.*)' \(choose from (.*)\)", message)
        nearest = choice and suggest(choice[1], re.findall(r"[\w-]+", choice[2]))
        raise InputError(message, fix=nearest or f"see `{self.prog} --help`")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self.get_default("overrides") is None:
            return super().parse_known_args(args, namespace)
        own, overrides = self._split(args)
        namespace, unknown = super().parse_known_args(own, namespace)
        if unknown and unknown[0].endswith((".yaml", ".yml")):
            raise InputError("a config comes after --config", fix=f"write --config {unknown[0]}")
        namespace.overrides = overrides
        return namespace, unknown

    def _split(self, argv: Sequence[str]) -> tuple[list[str], list[tuple[str, list[str]]]]:
        """Overrides never reach argparse, which would take a prompt such as `-x` for an option."""
        own: list[str] = []
        overrides: list[tuple[str, list[str]]] = []
        words = deque(argv)
        while words:
            word = words.popleft()
            option, equals, value = word.partition("=")
            if option in self._option_string_actions or not OPTION.fullmatch(word):
                own.append(word)
                continue
            if nearest := get_close_matches(option, self._option_string_actions, n=1, cutoff=0.85):
                raise InputError("unknown option", option, f"did you mean {nearest[0]}?")
            values = [value] if equals else []
            while words and not OPTION.fullmatch(words[0]):
                values.append(words.popleft())
            if option != "--options":
                overrides.append((option[2:], values))
            elif values and all("=" in pair for pair in values):
                overrides += [(name, [text]) for name, _, text in (pair.partition("=") for pair in values)]
            else:
                raise InputError("expected KEY=VALUE after it", option, "write --options seed=1 cpu.threads=4")
        return own, overrides


def add_config(parser: argparse.ArgumentParser) -> None:
    explanation = "the job's YAML file; give it again to lay another file over the first"
    parser.add_argument("--config", action="append", default=[], metavar="FILE", help=explanation)
    parser.add_argument_group("overrides", OVERRIDES)
    parser.set_defaults(overrides=[])


def config_from(args: argparse.Namespace) -> "Config":
    from launcher.config import load_config
    from launcher.config.command_line import read_overrides

    if not args.config and not args.overrides:
        raise InputError("no config is given", fix="add --config FILE; `mindlaunch init` lists configs to start from")
    return load_config(args.config, read_overrides(args.overrides))
