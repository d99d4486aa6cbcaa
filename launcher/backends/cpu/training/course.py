"""Which samples each step learns from, and which are held out. It follows from the config and the step's number."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import xxhash

from launcher.backends.cpu.training.batch import Sample
from launcher.config import Config
from launcher.data.rows import IGNORED
from launcher.errors import InputError


class Course:
    def __init__(
        self, config: Config, rows: Iterable[Iterable[tuple[np.ndarray, np.ndarray]]], vocab_size: int
    ) -> None:
        """A row is a padded sample or several packed ones. As in MindFormers, a batch's size counts rows."""
        dataset, runner = config.train_dataset, config.runner_config
        assert dataset
        taught = [[sample for pair in row if (sample := _up_to_last_label(*pair, vocab_size))] for row in rows]
        samples = [sample for row in taught for sample in row]
        if not samples:
            raise InputError("no sample has a label to learn", "train_dataset", "look at `mindlaunch data preview`")
        self.longest = max(len(sample.ids) for sample in samples)
        self.held_out = _hold_out(samples, config)
        held = set(map(id, self.held_out))
        self.rows = [kept for row in taught if (kept := [sample for sample in row if id(sample) not in held])]

        self._seed = (config.seed if dataset.seed is None else dataset.seed) if dataset.data_loader.shuffle else None
        self._size = (dataset.batch_size or runner.batch_size) * runner.gradient_accumulation_steps
        whole, remainder = divmod(len(self.rows), self._size)
        self._steps_per_round = whole + bool(remainder and not dataset.drop_remainder)
        if not self._steps_per_round:
            cause = f"{len(self.rows):,} rows do not fill one step of {self._size:,}"
            fix = "lower batch_size or gradient_accumulation_steps, or set train_dataset.drop_remainder: False"
            raise InputError(cause, "runner_config", fix)
        self.never_reached = remainder if dataset.drop_remainder and self._seed is None else 0
        self.steps_per_epoch = self._steps_per_round * dataset.repeat
        self.steps = self.steps_per_epoch * runner.epochs

    def samples(self, done: int) -> list[Sample]:
        """Those of the step that follows `done` others."""
        round_, step = divmod(done, self._steps_per_round)
        numbers = _order(len(self.rows), self._seed, round_)[step * self._size : (step + 1) * self._size]
        return [sample for number in numbers for sample in self.rows[number]]


@lru_cache(maxsize=1)
def _order(rows: int, seed: int | None, round_: int) -> np.ndarray:
    return np.arange(rows) if seed is None else np.random.default_rng([seed, round_]).permutation(rows)


def _up_to_last_label(ids: np.ndarray, labels: np.ndarray, vocab_size: int) -> Sample | None:
    """Later tokens change no loss."""
    places = np.flatnonzero(labels != IGNORED)
    if not len(places):
        return None
    sample = Sample(ids[: places[-1] + 1], labels[: places[-1] + 1])
    used = np.concatenate([sample.ids, labels[places]])
    if len(unknown := used[(used < 0) | (used >= vocab_size)]):
        cause = f"a row has the token id {unknown[0]}, and the model's ids go from 0 to {vocab_size - 1}"
        raise InputError(cause, "train_dataset", "prepare the data with this model's tokenizer")
    return sample


def _hold_out(samples: Sequence[Sample], config: Config) -> list[Sample]:
    """Chosen by content, so that packing changes nothing, and no copy of a held-out sample is trained on."""
    split = config.finetune.eval_split
    if not split:
        return []
    count = int(split) if split >= 1 else max(1, round(split * len(samples)))
    keys = np.array([xxhash.xxh3_64_intdigest(sample.ids.tobytes(), config.seed) for sample in samples], np.uint64)
    order = np.argsort(keys, kind="stable")
    held = [samples[number] for number in order[keys[order] <= keys[order[min(count, len(keys)) - 1]]]]
    if len(held) == len(samples):
        cause = f"would hold out all {len(samples):,} samples"
        raise InputError(cause, config.where("finetune.eval_split"), "lower it, or use more data")
    return held
