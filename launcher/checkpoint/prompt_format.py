"""The prompt format that an adapter was trained in. It is kept in the adapter's folder, and in a merged model's."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from launcher.checkpoint.folder import model_folder, optional_json
from launcher.checkpoint.hub import SMALL_FILES
from launcher.config import Config
from launcher.errors import InputError
from launcher.files import write_json

PROMPT_CONFIG, TEMPLATE, NAMED_TEMPLATES = "prompt_config.json", "chat_template.jinja", "additional_chat_templates"
TOKENIZER_WORDS = ("token", "vocab", "merges", "template", ".model", PROMPT_CONFIG, "generation_config")


class PromptFormat(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    version: Literal[1] = 1
    raw: bool = False
    """Whether a text prompt is continued as it is, even though there is a chat template."""
    system_prompt: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    allowed_special_tokens: tuple[str, ...] = ()
    stop_tokens: tuple[str, ...] = ()
    """The tokens that training taught the model to end with."""
    chat_template: str | dict[str, str] | None = None
    """Only for `write`, which puts it in transformers' own files. It is read with the tokenizer."""

    def write(self, folder: Path) -> None:
        write_json(folder / PROMPT_CONFIG, self.model_dump(exclude={"chat_template"}))
        named = {"default": self.chat_template} if isinstance(self.chat_template, str) else self.chat_template or {}
        for name, source in named.items():
            path = folder / TEMPLATE if name == "default" else folder / NAMED_TEMPLATES / f"{Path(name).name}.jinja"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(source.encode())


def prompt_format(config: Config) -> PromptFormat:
    """The format for a job: its own keys, over those that its adapter or else its model was trained with."""
    trained = read_prompt_format(_trained_folder(config))
    asks_for_chat = config.apply_chat_template is True or bool(config.system_prompt)
    if config.apply_chat_template is False and not config.mode.reads_training_data:
        trained = PromptFormat(stop_tokens=trained.stop_tokens)  # raw text has no place for the rest
    keys = {
        "raw": trained.raw and not asks_for_chat,
        "system_prompt": trained.system_prompt if config.system_prompt is None else config.system_prompt,
        "chat_template_kwargs": trained.chat_template_kwargs | config.chat_template_kwargs,
        "allowed_special_tokens": config.allowed_special_tokens or trained.allowed_special_tokens,
    }
    return trained.model_copy(update=keys)


def read_prompt_format(folder: Path | None) -> PromptFormat:
    if folder is None:
        return PromptFormat()
    return parse_prompt_format(optional_json(folder, PROMPT_CONFIG), folder / PROMPT_CONFIG)


def parse_prompt_format(values: object, path: Path) -> PromptFormat:
    try:
        return PromptFormat.model_validate(values)
    except ValidationError as error:
        detail = error.errors()[0]
        cause = f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}"
        raise InputError(cause, path, "restore the file; if a newer mindlaunch wrote it, upgrade") from None


def adapter_files(folder: Path) -> list[Path]:
    """The files of an adapter's folder that affect its answers."""
    small = (path for pattern in SMALL_FILES for path in folder.glob(pattern))
    for_prompts = (path for path in small if any(word in path.name for word in TOKENIZER_WORDS))
    return sorted({*folder.glob("adapter_*.*"), *for_prompts, *folder.glob(f"{NAMED_TEMPLATES}/*.jinja")})


def _trained_folder(config: Config) -> Path | None:
    if config.adapter_dir and Path(config.adapter_dir, PROMPT_CONFIG).exists():
        return Path(config.adapter_dir)
    with suppress(InputError):  # a legacy config may have no folder, and loading the tokenizer reports a wrong one
        return model_folder(config)
    return None
