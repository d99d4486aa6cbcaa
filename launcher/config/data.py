"""The keys of `train_dataset` and `preprocess`."""

from typing import Annotated, Any, Literal

from pydantic import (
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeInt,
    PositiveInt,
    Tag,
    field_validator,
    model_validator,
)

from launcher.config.section import Section
from launcher.errors import suggest

Length = Annotated[int, Field(ge=2)]
Patterns = str | tuple[str, ...]


class HandlerTokenizer(Section):
    """A handler's tokenizer, where it is not the job's."""

    pretrained_model_dir: str | None = None
    trust_remote_code: bool | None = None
    padding_side: Literal["left", "right"] | None = None
    """Training rows are padded on the right whatever this says."""
    use_fast: bool | None = None
    type: str | None = None
    """With `use_legacy: True`, one of MindFormers' tokenizers. It takes the keys below, as `processor.tokenizer` does."""
    vocab_file: str | None = None
    bos_token: str | None = None
    eos_token: str | None = None
    pad_token: str | None = None
    unk_token: str | None = None


class TokenizingHandler(Section):
    """What the handlers that turn rows into tokens have in common."""

    seq_length: Length | None = None
    """Left out, PackingHandler's, else `model.model_config.seq_length`, else 4096 within the model's context."""
    padding: bool = True
    """False leaves each row as long as its sample. Packed rows are always padded."""
    is_dynamic: bool = False
    """MindFormers' older way to say `padding: False`."""
    columns: dict[str, str] = {}
    """The handler's name for a column, then the data's: `{instruction: question, output: answer}`."""
    on_error: Literal["raise", "skip"] | None = None
    """Left out, the data loader's."""
    pretrained_model_dir: str | None = None
    trust_remote_code: bool | None = None
    tokenizer: HandlerTokenizer = Field(default_factory=HandlerTokenizer)
    output_columns: tuple[str, ...] | None = None
    """The columns to keep. Left out, all."""


class ConversationHandler(TokenizingHandler):
    """Alpaca rows, or ShareGPT and OpenAI messages, through the model's chat template."""

    type: Literal["AlpacaInstructDataHandler", "AlpacaInsturctDataHandler", "ChatDataHandler"]
    too_long: Literal["cut", "drop", "error"] = "cut"
    """`cut` keeps the first `seq_length` tokens, and drops a sample whose answer starts after them."""


class TextHandler(TokenizingHandler):
    """Documents for pre-training."""

    type: Literal["TextDataHandler"]
    too_long: Literal["split", "cut", "drop", "error"] = "split"
    """`split` carries a long document on in further samples."""
    eod_token: str | None = None
    """The token that ends each document. Left out, the tokenizer's `eos_token`."""


class PackingHandler(Section):
    """Several samples in each row."""

    type: Literal["PackingHandler"]
    seq_length: Length | None = None
    pack_strategy: Literal["pack", "truncate"] | None = None
    """`pack`, the default, keeps samples whole. `truncate` fills every row by carrying text on in the next."""
    output_columns: tuple[str, ...] | None = None


class SliceHandler(Section):
    """`take` keeps the first `n` rows, and `skip` the rest."""

    type: Literal["take", "skip"]
    n: NonNegativeInt


class ShuffleHandler(Section):
    type: Literal["shuffle"]
    seed: NonNegativeInt | None = None
    """Left out, the job's."""


class OwnHandler(Section):
    """A function of the user's, from a row to a row, a list of rows or None. Other keys become its arguments."""

    model_config = ConfigDict(extra="allow")

    type: str
    """The function's name."""
    file: str
    """The Python file that defines it."""


HANDLERS = {
    "AlpacaInstructDataHandler": "conversation",
    "AlpacaInsturctDataHandler": "conversation",
    "ChatDataHandler": "conversation",
    "TextDataHandler": "text",
    "PackingHandler": "packing",
    "take": "slice",
    "skip": "slice",
    "shuffle": "shuffle",
}


def _kind(handler: Any) -> str:
    keys = handler if isinstance(handler, dict) else vars(handler)
    return f"<{'own' if 'file' in keys else HANDLERS[keys['type']]}>"


Handler = Annotated[
    Annotated[ConversationHandler, Tag("<conversation>")]
    | Annotated[TextHandler, Tag("<text>")]
    | Annotated[PackingHandler, Tag("<packing>")]
    | Annotated[SliceHandler, Tag("<slice>")]
    | Annotated[ShuffleHandler, Tag("<shuffle>")]
    | Annotated[OwnHandler, Tag("<own>")],
    Discriminator(_kind),
]


class AdaptorConfig(Section):
    """MindFormers' older names for `create_compressed_eod_mask` and `compressed_eod_mask_length`."""

    compress_mask: bool = False
    eod_pad_length: Length = 128


class DataLoader(Section):
    """Where the rows come from, and the handlers that they go through."""

    type: str = "HFDataLoader"
    """HFDataLoader or CommonDataLoader. MindFormers' other loaders are handed to it on Ascend."""
    path: str | None = None
    """json, csv, parquet, arrow or text; or a file, a folder or a hub data set. Left out, the files' names tell."""
    data_files: Patterns | dict[str, Patterns] | None = None
    """Files or globs, or those of each split."""
    data_dir: str | None = None
    """The folder that `data_files` are in."""
    split: str = "train"
    name: str | None = None
    """The subset of a hub data set."""
    revision: str | None = None
    cache_dir: str | None = None
    token: str | bool | None = None
    """For a gated hub data set. Write `${oc.env:HF_TOKEN}`, which saved configs leave unresolved."""
    field: str | None = None
    """The key under which a JSON file holds its list of rows."""
    delimiter: str | None = Field(None, min_length=1, max_length=1)
    """Of a CSV file. Left out, the header tells."""
    sample_by: Literal["line", "paragraph", "document"] = "line"
    """What makes a row in a text file."""
    load_func: Literal["load_dataset", "load_from_disk"] = "load_dataset"
    dataset_path: str | None = None
    """The folder of a saved data set, for `load_from_disk`."""

    handler: tuple[Handler, ...] = ()
    on_error: Literal["raise", "skip"] = "raise"
    """`skip` sends a malformed row to the rejects file, and goes on."""
    shuffle: bool = False
    """Whether training visits the rows in a new order each epoch."""
    create_attention_mask: bool = False
    """Batches carry a dense `attention_mask` that keeps packed samples apart."""
    create_compressed_eod_mask: bool = False
    """Batches carry `actual_seq_len` instead, which is far smaller."""
    compressed_eod_mask_length: Length = 128
    """The width of `actual_seq_len`. A packed row holds one sample fewer than this, at most."""
    packing: Literal["pack", "truncate"] | None = None
    """MindFormers' older place for `pack_strategy`."""
    adaptor_config: AdaptorConfig | None = None

    # MindFormers' own, for its trainer and its other loaders.
    auto_register: str | None = None
    use_broadcast_data: bool | None = None
    dataset_dir: str | None = None
    dataset_files: Any = None
    datasets_type: str | None = None
    sizes: Any = None
    config: dict[str, Any] | None = None

    @field_validator("handler", mode="before")
    @classmethod
    def _name_unknown_handlers(cls, handlers: Any) -> Any:
        handlers = [handlers] if isinstance(handlers, dict) else handlers or ()
        for number, handler in enumerate(handlers if isinstance(handlers, list | tuple) else ()):
            if isinstance(handler, Section):
                continue
            if not isinstance(handler, dict) or not isinstance(name := handler.get("type"), str):
                raise ValueError(f"handler {number} needs a type, as in `- type: ChatDataHandler`")
            if name not in HANDLERS and "file" not in handler:
                hint = suggest(name, HANDLERS) or f"use one of {', '.join(HANDLERS)}; for your own, add `file:`"
                raise ValueError(f"there is no handler {name}: {hint}")
        return handlers

    @model_validator(mode="after")
    def _check_order(self) -> "DataLoader":
        steps = [step for step in self.handler if isinstance(step, OwnHandler | TokenizingHandler | PackingHandler)]
        rest = [step for step in steps if not isinstance(step, OwnHandler)]
        expected = zip(rest, (TokenizingHandler, PackingHandler), strict=False)
        in_order = all(isinstance(step, kind) for step, kind in expected) and steps[len(steps) - len(rest) :] == rest
        if len(rest) > 2 or not in_order:
            raise ValueError(
                "handlers go in this order: your own, then one of AlpacaInstructDataHandler, ChatDataHandler and "
                "TextDataHandler, then PackingHandler"
            )
        if self.packing and not self.packer:
            raise ValueError("`packing` needs a PackingHandler as the last handler")
        return self

    @property
    def is_ours(self) -> bool:
        """Whether our handlers serve this loader."""
        return self.type in ("HFDataLoader", "CommonDataLoader")

    @property
    def tokenizing(self) -> ConversationHandler | TextHandler | None:
        return next((step for step in self.handler if isinstance(step, ConversationHandler | TextHandler)), None)

    @property
    def packer(self) -> PackingHandler | None:
        return next((step for step in self.handler if isinstance(step, PackingHandler)), None)

    @property
    def compresses_mask(self) -> bool:
        return self.adaptor_config.compress_mask if self.adaptor_config else self.create_compressed_eod_mask

    @property
    def boundary_width(self) -> int:
        return self.adaptor_config.eod_pad_length if self.adaptor_config else self.compressed_eod_mask_length


class TrainDataset(Section):
    """Training data, as MindFormers describes it."""

    data_loader: DataLoader = Field(default_factory=DataLoader)
    batch_size: PositiveInt | None = None
    """Left out, `runner_config.batch_size`."""
    drop_remainder: bool = True
    """Leave out an epoch's last batch if it is short."""
    seed: NonNegativeInt | None = None
    """Of `data_loader.shuffle`. Left out, the job's."""
    input_columns: tuple[str, ...] | None = None
    """The columns of a batch, in order. Left out, all."""
    repeat: PositiveInt = 1

    # MindFormers' own, for its trainer.
    construct_args_key: tuple[str, ...] | None = None
    output_columns: tuple[str, ...] | None = None
    num_parallel_workers: PositiveInt | None = None
    python_multiprocessing: bool | None = None
    numa_enable: bool | None = None
    prefetch_size: PositiveInt | None = None
    dynamic_batch: bool | None = None
    divisor: int | None = None
    remainder: int | None = None
    pad_token_id: Any = None
    micro_batch_num: PositiveInt | None = None
    eod_reset: bool | None = None
    eod_token_id: int | None = None
    auto_tune: bool | None = None
    autotune_per_step: int | None = None
    filepath_prefix: str | None = None
    profile: bool | None = None
    token_monitor: bool | None = None
    token_monitor_config: dict[str, Any] | None = None

    def ascend_only(self) -> list[str]:
        """The given keys that only MindFormers' trainer reads."""
        ours = {"data_loader", "batch_size", "drop_remainder", "seed", "input_columns", "repeat"}
        of_loader = self.data_loader.model_fields_set & {"auto_register", "use_broadcast_data"}
        names = [*(self.model_fields_set - ours), *(f"data_loader.{name}" for name in of_loader)]
        return sorted(f"train_dataset.{name}" for name in names)


class Preprocess(Section):
    """What `run_mode: preprocess` writes."""

    format: Literal["parquet", "megatron"] = "parquet"
    """Megatron's .bin and .idx hold no labels, so they serve TextDataHandler only."""
    processes: PositiveInt | None = None
    """Left out, one for each core, within the free memory."""
