"""The checks that need no loaded tokenizer: files that are damaged, or that disagree with the vocabulary in use."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.checkpoint.embedding import vocabulary_tensors
from launcher.checkpoint.folder import optional_json
from launcher.checkpoint.weights import Weights
from launcher.errors import InputError
from launcher.tokenizer.tools.report import Report, Severity
from launcher.vocab.bpe import is_byte_level, merges_of
from launcher.vocab.definition import Definition
from launcher.vocab.formats import merge_lines, read_pieces, refuse_cut_merges, vocabulary_files
from launcher.vocab.settings import MODEL_CONFIGS, embedding_rows

CONFIGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", *MODEL_CONFIGS)
EXPORT = "`mindlaunch tokenizer export` writes a folder that other tools read correctly"


@contextmanager
def reporting(report: Report, severity: Severity = "error") -> Iterator[None]:
    try:
        yield
    except InputError as error:
        report.add_error(error, severity)


def check_configs(report: Report, folder: Path) -> None:
    for name in CONFIGS:
        with reporting(report):
            optional_json(folder, name)
    if not (folder / "tokenizer_config.json").exists():
        cause = "tokenizer_config.json is missing: it names the special tokens and often holds the chat template"
        report.add("warning", folder, cause, "download it from the model's repository")


def check_weights(report: Report, folder: Path) -> None:
    """Sets the report's embedding rows, from the weights if they are there."""
    with reporting(report):
        report.embedding_rows = declared = embedding_rows(folder)
        if not any(folder.glob("*.safetensors")):
            return
        weights = Weights(folder)
        for name in vocabulary_tensors(weights):
            report.embedding_rows = rows = weights.shapes[name][0]
            if declared not in (None, rows):
                cause = f"vocab_size is {declared:,}, but {name} has {rows:,} rows"
                report.add("error", folder / "config.json", cause, "use the config.json that came with the weights")


def check_spare_vocabularies(report: Report, folder: Path, definition: Definition) -> None:
    """We read only the first vocabulary file. Converters and older tools read the others."""
    backend, family = definition.backend, definition.vocabulary.family
    added = backend.get_added_tokens_decoder()
    for path in vocabulary_files(folder)[1:]:
        with reporting(report, "warning"):
            pieces, own = read_pieces(path), backend.get_vocab(with_added_tokens=False)
            if pieces != own and any(number not in added for _, number in pieces.items() ^ own.items()):
                cause = (
                    f"cut off, or another model's: its {len(pieces):,} pieces are not those of the vocabulary in use"
                )
                raise InputError(cause, path, EXPORT)
            if path.name == "vocab.json" and is_byte_level(backend):
                last = backend.id_to_token(family.size - 1) if family else "".join([[], *merges_of(backend)][-1])
                refuse_cut_merges(folder / "merges.txt", merge_lines(folder / "merges.txt"), last)
