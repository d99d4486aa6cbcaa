"""Training rows from our handlers, saved for MindFormers' own loader, and the keys that must agree with them."""

from pathlib import Path
from typing import Any

from launcher.backends.ascend.families import Settings
from launcher.backends.ascend.settings import in_model, overlay
from launcher.backends.ascend.training_plan import TrainingPlan
from launcher.config import Config
from launcher.config.sections.data import DataLoader
from launcher.data import build_dataset
from launcher.data.plan import Plan, data_loader
from launcher.data.rows import COLUMNS
from launcher.errors import InputError
from launcher.vocab.library import import_transformers

KEY = "train_dataset.data_loader"
SHORTEST_COMPRESSED = 2048
"""MindFormers refuses to compress the mask of shorter rows."""


def write_rows(config: Config, folder: Path) -> None:
    """As a saved data set, which MindFormers maps from disk. Parquet it would first copy into its cache."""
    import pyarrow.compute as pc

    loader = data_loader(config)
    if loader.tokenizing:  # a compiled graph takes one shape, and padding changes no loss
        handler = f"{KEY}.handler.{loader.handler.index(loader.tokenizing)}"
        config = config.override({f"{handler}.padding": True, f"{handler}.is_dynamic": False})
    rows = build_dataset(config)
    if len(pc.unique(pc.list_value_length(rows.data["input_ids"]))) > 1:
        raise InputError("the prepared rows differ in length", KEY, "prepare them with padding: True")
    rows.with_format("numpy", dtype="int32").save_to_disk(folder)


def row_keys(config: Config, plan: TrainingPlan, folder: Path, written_at: Path | None = None) -> Settings:
    """`folder` is where MindFormers will find what `write_rows` wrote."""
    import_transformers()
    from datasets import load_from_disk

    rows, loader = load_from_disk(written_at or folder), data_loader(config)
    _check_count(len(rows), plan)
    first, shifts = rows[0], Plan.of(config).model_shifts and "loss_mask" not in rows.column_names
    columns: list[str] = rows.column_names
    masking: dict[str, Any] = {}
    if "actual_seq_len" in first:
        is_dense = _takes_dense_mask(loader, plan.settings["model"]["model_config"], len(first["input_ids"]))
        columns = [*COLUMNS[:4], "attention_mask" if is_dense else "actual_seq_len"]
        masking = {
            "create_attention_mask": True,
            "create_compressed_eod_mask": not is_dense,
            "compressed_eod_mask_length": len(first["actual_seq_len"]),
        }
    section = {key: value for key, value in config.to_dict()["train_dataset"].items() if key != "data_loader"}
    section |= {"input_columns": columns, "construct_args_key": list(columns), "output_columns": list(columns)}
    section["drop_remainder"] = True
    section["data_loader"] = masking | {
        "type": "HFDataLoader",
        "load_func": "load_from_disk",
        "dataset_path": str(folder),
        "shuffle": loader.shuffle,
        # Every worker maps the rows. The stand-in that MindFormers gives those who do not lacks our columns.
        "use_broadcast_data": False,
    }
    replicas = plan.degrees.data_parallel
    strategy = [[replicas, 1, 1, 1] if column == "attention_mask" else [replicas, 1] for column in columns]
    return overlay(
        {"train_dataset": section, "parallel": {"full_batch": False, "dataset_strategy": strategy}},
        in_model(seq_length=len(first["input_ids"]) - shifts, input_sliced_sig=not shifts),
    )


def _takes_dense_mask(loader: DataLoader, keys: Settings, length: int) -> bool:
    """Both masks keep packed samples apart. The dense one grows with the square of the length."""
    if keys.get("use_attn_mask_compression") or keys.get("use_eod_attn_mask_compression"):
        return False  # the model would throw a dense mask away
    is_asked_for = loader.create_attention_mask and not loader.compresses_mask
    return is_asked_for or length < SHORTEST_COMPRESSED or keys.get("use_flash_attention") is False


def _check_count(count: int, plan: TrainingPlan) -> None:
    runner, degrees = plan.settings["runner_config"], plan.degrees
    parts = degrees.micro_batch_num if degrees.pipeline_stage > 1 else runner["gradient_accumulation_steps"]
    if count < (step := runner["batch_size"] * parts * degrees.data_parallel):
        cause = f"one step takes {step} rows, and the data makes {count}"
        raise InputError(cause, "runner_config.batch_size", "use a smaller batch, or more data")
