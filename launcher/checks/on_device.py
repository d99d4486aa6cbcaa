"""`mindlaunch check --on-device`: whether a device gives the answers that the CPU reference gives.

Two right implementations part ways at the first near-tie, so texts are not compared. The device answers, and the
reference says how likely it finds each of those tokens.
"""

import signal
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import active_children, get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from launcher.checkpoint.folder import model_folder, weights_path
from launcher.checkpoint.job_model import PUBLISHED_NAME
from launcher.config import Config, load_config
from launcher.engine.sampler import log_normalizers
from launcher.engine.types import Request, Sampling
from launcher.errors import InputError, JobError
from launcher.files import write_json
from launcher.llm import LLM
from launcher.models.spec import ModelSpec, read_settings
from launcher.workers import Worker

# Unequal lengths show a fault in padding, and the long one a fault in positions.
PROMPTS = [
    "Once",
    "The three primary colours are",
    "上海是一座",
    " ".join(f"Box {number} holds {number * 37 % 101} pears." for number in range(1, 25)) + " So box 2 holds",
]
NEW_TOKENS = 24
MOST_MEAN_DIFFERENCE = 0.1
MOST_SHORTFALL = 1.0
"""Both are in nats. They allow for bfloat16, whose steps are 0.125 at the size of a typical logit."""
CHANGEABLE = ("rope_theta", "rope_scaling", "rope_parameters", "max_position_embeddings", "rms_norm_eps")
"""The keys of config.json that an Ascend job may set in `model.model_config` and still use the same weights."""


@dataclass(frozen=True)
class Comparison:
    differences: list[float]
    """For each token, how far apart the two log-probabilities are."""
    shortfalls: list[float]
    """For each token, how much likelier the reference finds its own first choice."""

    @property
    def agrees(self) -> bool:
        return bool(np.mean(self.differences) <= MOST_MEAN_DIFFERENCE and np.max(self.shortfalls) <= MOST_SHORTFALL)

    def __str__(self) -> str:
        verdict = "PASS: the device agrees with" if self.agrees else "FAIL: the device differs from"
        return (
            f"{self.shortfalls.count(0)} of {len(self.shortfalls)} tokens are the reference's first choice, and the "
            f"worst is {np.max(self.shortfalls):.3f} behind it (at most {MOST_SHORTFALL})\n"
            f"log-probabilities differ by {np.mean(self.differences):.3f} on average (at most {MOST_MEAN_DIFFERENCE})\n"
            f"{verdict} the CPU reference"
        )


def compare_with_reference(config: Config) -> Comparison | None:
    """None for the other workers of a tensor-parallel model, which only help the first to answer."""
    try:
        settings = _model_settings(config)
        ModelSpec.parse(settings, model_folder(config) / "config.json")
    except InputError as error:
        fix = "test the cards with a model that it can run, such as Qwen/Qwen3-0.6B"
        raise InputError(f"there is no reference, as {error.cause}", "--on-device", fix) from None
    llm = LLM(config.override({"run_mode": "predict"}))
    sampling, room = Sampling(NEW_TOKENS, logprobs=True), max(llm.backend.context_length - NEW_TOKENS, 1)
    answers: dict[Request, list[tuple[int, float]]] = {
        Request(llm.tokenizer.encode(prompt)[:room], sampling): [] for prompt in PROMPTS
    }
    for request in answers:
        llm.backend.submit(request)
    unfinished = len(answers)
    while unfinished:
        for event in llm.backend.step():
            answers[event.request] += zip(event.token_ids, event.logprobs, strict=True)
            unfinished -= bool(event.finish_reason)
    if Worker.from_environment().rank:
        return None

    keys = {"load_checkpoint": str(weights_path(config)), "adapter_dir": config.adapter_dir or ""}
    pairs = [(list(request.prompt), answer) for request, answer in answers.items()]
    with TemporaryDirectory() as folder:  # the CPU decoder follows config.json alone
        write_json(Path(folder) / "config.json", settings)
        keys["pretrained_model_dir"] = folder
        return _in_another_process(partial(_compare, keys, pairs, len(llm.tokenizer)))


def _model_settings(config: Config) -> dict[str, Any]:
    """The model's config.json, as the job changes it."""
    given = (config.to_dict().get("model") or {}).get("model_config") or {}
    changes = {PUBLISHED_NAME.get(name): value for name, value in given.items() if value is not None}
    return read_settings(model_folder(config)) | {key: changes[key] for key in CHANGEABLE if key in changes}


def _in_another_process(compare: Callable[[], Comparison]) -> Comparison:
    """MindSpore keeps to one device for the life of a process."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        on_ctrl_c = signal.signal(signal.SIGINT, signal.SIG_IGN)  # the child inherits this, and so prints no traceback
        comparison = pool.submit(compare)
        signal.signal(signal.SIGINT, on_ctrl_c)
        try:
            return comparison.result()
        except BrokenExecutor:
            raise JobError("the reference was killed, which often means that memory ran out") from None
        except KeyboardInterrupt:
            for child in active_children():
                child.kill()
            raise


def _compare(keys: dict[str, str], pairs: list[tuple[list[int], list[tuple[int, float]]]], tokens: int) -> Comparison:
    from launcher.backends.cpu.backend import load

    reference = load(load_config(None, keys | {"cpu.kernels": "mindspore"}))
    comparison = Comparison([], [])
    for prompt, answer in pairs:
        rows = np.concatenate(list(reference.logits(prompt + [token for token, _ in answer[:-1]])))[-len(answer) :]
        for row, (token, logprob) in zip(rows, answer, strict=True):
            comparison.differences.append(abs(float(row[token] - log_normalizers(row)) - logprob))
            comparison.shortfalls.append(float(row[:tokens].max() - row[token]))
    return comparison
