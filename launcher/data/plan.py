"""What a config asks of the data, with every default resolved."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from launcher.checkpoint.folder import model_folder, optional_json
from launcher.config import Config
from launcher.config.sections.data import DataLoader
from launcher.config.sections.handlers import (
    Handler,
    OwnHandler,
    PackingHandler,
    SliceHandler,
    TextHandler,
    TokenizingHandler,
)
from launcher.data.rows import Layout
from launcher.data.source import KEY
from launcher.errors import InputError
from launcher.files import user_path

log = logging.getLogger(__name__)

DEFAULT_SEQ_LENGTH = 4096
ADD_A_HANDLER = "add AlpacaInstructDataHandler, ChatDataHandler or TextDataHandler"
CONTEXT_KEYS = ("max_position_embeddings", "seq_length", "n_positions")


def data_loader(config: Config) -> DataLoader:
    if config.train_dataset is None or "data_loader" not in config.train_dataset.model_fields_set:
        raise InputError("no training data is named", KEY, "add this section, with data_files and a handler")
    return config.train_dataset.data_loader


@dataclass(frozen=True)
class Plan:
    """Records go through `on_records` in one process and `in_workers` in any, and then become samples."""

    config: Config
    """The job's, with the handler's tokenizer in place of its own."""
    loader: DataLoader
    on_records: tuple[Handler, ...]
    in_workers: tuple[OwnHandler, ...]
    on_samples: tuple[Handler, ...]
    whole_documents: bool
    """Megatron's files hold documents of any length, and its loader cuts the rows."""

    @classmethod
    def of(cls, config: Config, *, preprocessing: bool = False) -> "Plan":
        loader = data_loader(config)
        whole_documents = preprocessing and config.preprocess.format == "megatron"
        if preprocessing and not loader.tokenizing:
            raise InputError("no handler turns the rows into tokens", config.where(f"{KEY}.handler"), ADD_A_HANDLER)
        if not loader.is_ours:
            raise InputError(f"{loader.type} runs only inside MindFormers", f"{KEY}.type", "use HFDataLoader")
        before = tuple(takewhile(lambda step: not isinstance(step, TokenizingHandler), loader.handler))
        shared = max((number for number, step in enumerate(before, 1) if not isinstance(step, OwnHandler)), default=0)
        own = tuple(step for step in before[shared:] if isinstance(step, OwnHandler))
        config = _with_tokenizer_of(loader.tokenizing, config) if loader.tokenizing else config
        plan = cls(config, loader, before[:shared], own, loader.handler[len(before) + 1 :], whole_documents)
        plan._check()
        return plan

    def first_rows(self, count: int) -> "Plan":
        """The same, for no more than the first rows of the source."""
        return replace(self, on_records=(SliceHandler(type="take", n=count), *self.on_records))

    @cached_property
    def folder(self) -> Path | None:
        """The model's, which a legacy tokenizer can do without."""
        is_named = self.config.pretrained_model_dir or self.config.load_checkpoint
        return model_folder(self.config) if is_named else None

    @cached_property
    def tokenizer(self) -> Any:
        from launcher.tokenizer import build_tokenizer

        return build_tokenizer(self.config, padding_side="right")

    @cached_property
    def seq_length(self) -> int:
        described = optional_json(self.folder, "config.json") if self.folder else {}
        context = next((value for key in CONTEXT_KEYS if isinstance(value := described.get(key), int)), None)
        steps = (self.loader.packer, self.loader.tokenizing)
        if given := next((step.seq_length for step in steps if step and step.seq_length), None):
            if context and given > context:
                log.warning("seq_length %d is past the model's context of %d tokens", given, context)
            return given
        length = self.config.model.settings.seq_length or DEFAULT_SEQ_LENGTH
        return min(length, context or length)

    @cached_property
    def vocab_size(self) -> int | None:
        """The rows of the model's embedding, where the job or the model's config.json gives them."""
        size = self._model_settings.get("vocab_size")
        with suppress(InputError):  # prepared rows can be read where the model is not at hand
            size = size or optional_json(model_folder(self.config), "config.json").get("vocab_size")
        return size if isinstance(size, int) else None

    @property
    def _model_settings(self) -> dict[str, Any]:
        return (self.config.to_dict().get("model") or {}).get("model_config") or {}

    @cached_property
    def model_shifts(self) -> bool:
        """A legacy model shifts its rows itself, unless they are packed or `input_sliced_sig` says that it is done."""
        return self.config.use_legacy and not self.loader.packer and not self._model_settings.get("input_sliced_sig")

    @property
    def strategy(self) -> str | None:
        return (self.loader.packer.pack_strategy or self.loader.packing or "pack") if self.loader.packer else None

    @cached_property
    def sample_limit(self) -> int | None:
        """The most tokens in a sample, or None where a long one flows on."""
        handler = self.loader.tokenizing
        assert handler
        if handler.too_long == "split" and (self.whole_documents or self.strategy == "truncate"):
            return None
        if self.whole_documents:
            return handler.seq_length or self.seq_length
        return min(handler.seq_length or self.seq_length, self.seq_length) + self.model_shifts

    @cached_property
    def layout(self) -> Layout:
        handler, packer = self.loader.tokenizing, self.loader.packer
        assert handler
        is_padded = bool(packer) or (handler.padding and not handler.is_dynamic)
        if is_padded and (handler.tokenizer.padding_side or self.config.to_dict().get("padding_side")) == "left":
            log.info("padding_side is left, which is for inference: training rows are padded on the right")
        return Layout(
            width=self.seq_length + self.model_shifts,
            pad_id=self.tokenizer.pad_token_id or 0,
            is_padded=is_padded,
            is_shifted=not self.model_shifts,
            boundary_width=self.loader.boundary_width if packer or self.wants_mask else None,
            only=(packer or handler).output_columns,
        )

    @property
    def wants_mask(self) -> bool:
        """MindFormers builds either mask from `actual_seq_len`, for rows of one sample too."""
        return self.loader.create_attention_mask or self.loader.compresses_mask

    @cached_property
    def own_files(self) -> tuple[Path, ...]:
        """Those of the user's own handlers."""
        return tuple(user_path(step.file) for step in self.loader.handler if isinstance(step, OwnHandler))

    @property
    def skips_bad_rows(self) -> bool:
        return ((self.loader.tokenizing and self.loader.tokenizing.on_error) or self.loader.on_error) == "skip"

    def _check(self) -> None:
        is_text = isinstance(self.loader.tokenizing, TextHandler)
        if self.strategy == "truncate" and not is_text:
            cause = "`truncate` would part answers from their prompts"
            raise InputError(cause, f"{KEY}.handler", "set pack_strategy: pack, which fills rows almost as well")
        if self.whole_documents and not is_text:
            cause = "Megatron's files hold no labels, so they serve TextDataHandler only"
            raise InputError(cause, "preprocess.format", "use format: parquet")
        if self.whole_documents and any(isinstance(step, PackingHandler) for step in self.on_samples):
            cause = "Megatron's files hold whole documents, which its loader packs"
            raise InputError(cause, "preprocess.format", "remove PackingHandler, or use format: parquet")


def _with_tokenizer_of(handler: TokenizingHandler, config: Config) -> Config:
    own = handler.tokenizer
    changes: dict[str, Any] = {}
    if (folder := own.pretrained_model_dir or handler.pretrained_model_dir) not in (None, config.pretrained_model_dir):
        changes |= {"pretrained_model_dir": folder, "load_checkpoint": ""}
    trust = handler.trust_remote_code if own.trust_remote_code is None else own.trust_remote_code
    if trust not in (None, config.trust_remote_code):
        changes["trust_remote_code"] = trust
    if own.use_fast is not None:
        changes["use_fast"] = own.use_fast
    if own.type:
        if not config.use_legacy:
            cause = f"{own.type} is one of MindFormers' legacy tokenizers"
            raise InputError(cause, f"{KEY}.handler", "set use_legacy: True, or remove the tokenizer's type")
        changes["processor.tokenizer"] = {"type": own.type, **(own.model_extra or {})}
    return config.override(changes) if changes else config
