"""Ascend as a device. See `launcher.backends.interface.Device`. Each function imports only what it needs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launcher.backends.ascend import runtime
from launcher.backends.interface import Finding, Trained, TrainingRun
from launcher.config import Config
from launcher.engine.types import Backend
from launcher.machine import uninterrupted


def check(config: Config, *, has_weights: bool) -> Iterator[Finding]:
    from launcher.backends.ascend.check import findings

    return findings(config, has_weights)


def load(config: Config, vocab_limit: int) -> Backend:
    """On a tensor-parallel rank other than 0, this follows rank 0 and then ends the process."""
    with uninterrupted():
        from launcher.backends.ascend import inference
    return inference.load(config, vocab_limit)


def follow(config: Config) -> None:
    """The part of a tensor-parallel rank other than 0. It returns once rank 0 has closed its backend."""
    with uninterrupted():
        from launcher.backends.ascend import inference
    inference.follow(config)


def train(config: Config, run: TrainingRun) -> Trained:
    from launcher.backends.ascend.training.run import train

    return train(config, run)


def trial_step(config: Config, samples: list[list[int]], work: Path) -> list[float]:
    from launcher.backends.ascend.training.trial import trial_step

    return trial_step(config, samples, work)


def export_mindformers(config: Config, output: Path, draft: Path) -> dict[str, Any]:
    from launcher.backends.ascend.export import export_mindformers

    return export_mindformers(config, output, draft)


describe_card = runtime.describe_card
workers_per_replica = runtime.workers_per_replica
serve_as_scheduler = runtime.introduce_workers
