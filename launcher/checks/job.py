"""Everything that can be found wrong with a job short of loading its weights."""

from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from launcher.backends import device_of, get_device
from launcher.backends.interface import Finding, finding
from launcher.checkpoint.folder import find_folder, model_folder
from launcher.checkpoint.weights import Weights
from launcher.config import Config
from launcher.data import handover
from launcher.data.plan import data_loader
from launcher.data.source import local_files
from launcher.errors import InputError, raise_together
from launcher.modes.batch.inputs import Prompts

PACKAGES = ("mindspore", "mindformers", "transformers")


def examine(config: Config, *, download: bool = False) -> Iterator[Finding]:
    """The same findings come with a card and without. A problem that several checks meet is given once.

    It imports neither MindSpore nor MindFormers, and fetches a hub model's weights only with `download`.
    """
    seen = set()
    for each in _findings(config, download):
        if not (isinstance(each.result, InputError) and str(each.result) in seen):
            seen.add(str(each.result))
            yield each


def _findings(config: Config, download: bool) -> Iterator[Finding]:
    yield Finding("packages", ", ".join(map(_package, PACKAGES)))
    if device := device_of(config):
        yield from get_device(device).check(config, has_weights=download or not lacks_hub_weights(config))
    if config.mode.generates:
        yield finding("tokenizer", lambda: _tokenizer(config))
    if config.mode.reads_prompts:
        yield finding("rows", lambda: _prompts(config))
    if config.mode.reads_training_data:
        yield finding("rows", lambda: _training_rows(config))


def lacks_hub_weights(config: Config) -> bool:
    """Whether the job needs weights that have yet to be downloaded."""
    name = config.load_checkpoint or config.pretrained_model_dir
    if not config.mode.runs_model or Path(name).exists():
        return False
    folder = None
    try:
        Weights(folder := hub_folder(config))
    except InputError:
        return folder is not None  # a name that leads nowhere is for the checks to report
    return False


def hub_folder(config: Config) -> Path:
    """The folder in the cache that the weights will be downloaded to."""
    return (
        find_folder(config.load_checkpoint, revision=config.revision)
        if config.load_checkpoint
        else model_folder(config)
    )


def _package(name: str) -> str:
    try:
        return f"{name} {version(name)}"
    except PackageNotFoundError:
        return f"no {name}"


def _tokenizer(config: Config) -> str:
    from launcher.chat.format import ChatFormat
    from launcher.llm.inputs import vocabulary_size
    from launcher.llm.settings import Settings
    from launcher.tokenizer import build_tokenizer
    from launcher.vocab.special import stop_ids

    folder, tokenizer = model_folder(config), build_tokenizer(config)
    stops = stop_ids(folder, tokenizer)
    chat = ChatFormat(tokenizer, config, stops)
    chat.prompt_ids("Hello")
    vocabulary_size(chat.encoder, folder)
    Settings.of_job(config, folder)
    return f"{len(tokenizer):,} tokens, and answers stop at {', '.join(map(str, sorted(stops)))}"


def _prompts(config: Config) -> str:
    count = Prompts(config).count()
    return f"{count:,} prompt{'s' * (count > 1)}"


def _training_rows(config: Config) -> str:
    raise_together(handover.find_problems(config))
    if not (loader := data_loader(config)).is_ours:
        return f"not checked: only MindFormers reads those of {loader.type}"
    if not local_files(loader):
        return "not read, as they are not in local files; the handlers and their tokenizer load"
    return "the first go through the tokenizer and the handlers"
