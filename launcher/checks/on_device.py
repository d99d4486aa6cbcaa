"""`mindlaunch check --on-device`: whether a device computes what the CPU reference computes, in each kind of step.

Two correct implementations diverge at the first near-tie, so texts are not compared. The device scores and generates,
and the reference says how likely it finds each of the same tokens.
"""

import platform
import shutil
import signal
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from multiprocessing import active_children, get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypeVar

import numpy as np

from launcher import __version__, backends
from launcher.checkpoint.folder import model_folder, weights_path
from launcher.checkpoint.job_model import PUBLISHED_NAME
from launcher.config import Config, load_config
from launcher.engine.types import Backend, Event, Request, Sampling
from launcher.errors import InputError, JobError
from launcher.files import write_json
from launcher.models.spec import ModelSpec, read_settings
from launcher.tokenizer import build_tokenizer
from launcher.workers import Worker

T = TypeVar("T")

# Unequal lengths show a fault in padding, and the long text a fault in positions.
SHORT_TEXTS = ["Once", "The three primary colours are", "上海是一座"]
LONG_TEXT = " ".join(f"Box {number} holds {number * 37 % 101} pears." for number in range(1, 30)) + " So box 2 holds"
PREFIX_TOKENS = 160
"""Of the long text: more than a block of the KV cache, and few enough to be scored in one pass."""
NEW_TOKENS = 24
REFERENCE_KEYS: dict[str, Any] = {"cpu.kernels": "mindspore"}
MAX_MEAN_DIFFERENCE = 0.1
MAX_SHORTFALL = 1.0
"""Both are in nats. They allow for bfloat16, whose steps are 0.125 at the size of a typical logit."""
CHANGEABLE = ("rope_theta", "rope_scaling", "rope_parameters", "max_position_embeddings", "rms_norm_eps")
"""The keys of config.json that an Ascend job may set in `model.model_config` and still use the same weights."""


class Scores(NamedTuple):
    """The device's log-probabilities for the last tokens of a text."""

    tokens: list[int]
    logprobs: list[float]
    were_generated: bool


class Reference(NamedTuple):
    logprobs: list[float]
    best: list[float]
    """At each position, the log-probability of the likeliest token."""


@dataclass
class Report:
    """It names no file and holds none of the user's text, unless an error does."""

    header: list[str]
    rows: dict[str, tuple[bool, str]] = field(default_factory=dict)
    """For each kind of step, whether it passed and what was measured."""

    @property
    def agrees(self) -> bool:
        return all(passed for passed, _ in self.rows.values())

    def __str__(self) -> str:
        rows = [f"{kind:<16}{'PASS' if passed else 'FAIL'}  {text}" for kind, (passed, text) in self.rows.items()]
        verdict = "PASS: the device agrees with" if self.agrees else "FAIL: the device differs from"
        return "\n".join(["", "For a bug report, copy from here:", *self.header, *rows, f"{verdict} the CPU reference"])


def compare_with_reference(config: Config) -> Report | None:
    """None on every worker but the first."""
    settings = _model_settings(config)
    try:
        spec = ModelSpec.parse(settings, model_folder(config) / "config.json")
    except InputError as error:
        fix = "test the cards with a model that it can run, such as Qwen/Qwen3-0.6B"
        raise InputError(f"there is no reference, as {error.cause}", "--on-device", fix) from None
    worker, on_ascend = Worker.from_environment(), backends.device_of(_for_inference(config)) == "Ascend"
    if config.mode.trains and worker.count > 1:
        raise InputError("a training job is tested on one card", "--on-device", "run this command without msrun")
    if on_ascend and worker.count == 1:
        config = config.override({"use_parallel": False})  # which makes every degree 1
    tokenizer = build_tokenizer(config)
    *short, long = (tokenizer.encode(text) for text in [*SHORT_TEXTS, LONG_TEXT])

    # Training comes first and in a process of its own, since a process keeps a card's memory until it ends.
    samples = [tokens for tokens in [*short, long[:PREFIX_TOKENS]] if len(tokens) > 1]
    errors: dict[str, JobError] = {}
    losses: list[float] = []
    if on_ascend and config.mode.trains and not config.use_legacy:
        try:
            losses = _in_another_process(partial(_train, config.to_dict(), samples))
        except JobError as error:
            errors["training"] = error
    steps: dict[str, list[Scores]] = {}
    try:
        with closing(backends.load_backend(_for_inference(config), len(tokenizer))) as backend:
            for kind, scores in _run_steps(backend, short, long):
                steps[kind] = scores
    except JobError as error:
        errors["inference"] = error
    if worker.rank:
        return None

    texts = [(scores.tokens, len(scores.logprobs)) for each in steps.values() for scores in each]
    texts += [(tokens, len(tokens) - 1) for tokens in samples if losses]
    keys = {"load_checkpoint": str(weights_path(config)), "adapter_dir": config.adapter_dir or ""}
    score = partial(_score_on_reference, keys, settings, texts, len(tokenizer))
    references = iter(_in_another_process(score) if texts else [])
    report = Report(_header(config, spec, on_ascend, worker.count))
    for kind, each in steps.items():
        report.rows[kind] = _compare([(scores, next(references)) for scores in each])
    if losses:
        report.rows["training"] = _compare_losses(losses, list(references))
    report.rows |= {kind: (False, str(error)) for kind, error in errors.items()}
    return report


def _model_keys(config: Config) -> dict[str, Any]:
    return (config.to_dict().get("model") or {}).get("model_config") or {}


def _model_settings(config: Config) -> dict[str, Any]:
    """The model's config.json, as the job changes it."""
    changes = {PUBLISHED_NAME.get(name): value for name, value in _model_keys(config).items() if value is not None}
    return read_settings(model_folder(config)) | {key: changes[key] for key in CHANGEABLE if key in changes}


def _for_inference(config: Config) -> Config:
    """A training job's model keys, such as float32 parameters and `pet_config`, do not apply."""
    names = _model_keys(config) if config.mode.trains and not config.use_legacy else {}
    dropped = [name for name in names if name != "compute_dtype" and PUBLISHED_NAME.get(name) not in CHANGEABLE]
    return config.override({"run_mode": "predict"} | {f"model.model_config.{name}": None for name in dropped})


def _run_steps(backend: Backend, short: list[list[int]], long: list[int]) -> Iterator[tuple[str, list[Scores]]]:
    """Requests that make the engine take each kind of step. A prompt whose start is cached is read as a later chunk."""
    room = max(backend.context_length - NEW_TOKENS, 4)
    short, long = [tokens[:room] for tokens in short], long[:room]
    prefix = long[: min(PREFIX_TOKENS, len(long) // 2)]

    def scoring(tokens: list[int], start: int) -> Request:
        return Request(tokens, Sampling(max_new_tokens=0), score_from=start)

    def generating(tokens: list[int]) -> Request:
        return Request(tokens, Sampling(NEW_TOKENS, logprobs=True))

    yield "prefill", _scores(backend, [scoring(tokens, 1) for tokens in [*short, prefix] if len(tokens) > 1])
    yield "chunked prefill", _scores(backend, [scoring(long, len(prefix) + 1)])
    yield "decode", _scores(backend, [generating(tokens) for tokens in [*short, long]])
    latecomers = [scoring(prefix + long[len(prefix) :][::-1], len(prefix) + 1), generating(prefix)]
    yield "mixed", _scores(backend, [generating(short[-1]), *latecomers], one_per_step=True)


def _scores(backend: Backend, requests: list[Request], one_per_step: bool = False) -> list[Scores]:
    scores = []
    for request, events in _events(backend, requests, one_per_step).items():
        tokens = [token for event in events for token in event.token_ids]
        logprobs = [logprob for event in events for logprob in event.logprobs]
        scored = [logprob for logprob, _ in events[0].prompt_logprobs]
        scores.append(Scores([*request.prompt, *tokens], scored + logprobs, bool(tokens)))
    return scores


def _events(backend: Backend, requests: Iterable[Request], one_per_step: bool = False) -> dict[Request, list[Event]]:
    events: dict[Request, list[Event]] = {}

    def step() -> None:
        for event in backend.step():
            if event.error:
                raise JobError(event.error)
            events[event.request].append(event)

    for request in requests:
        events[request] = []
        backend.submit(request)
        if one_per_step:
            step()
    while not all(own and own[-1].finish_reason for own in events.values()):
        step()
    return events


def _train(keys: dict[str, Any], samples: list[list[int]]) -> list[float]:
    config = load_config(None, keys)
    work = Path(config.output_dir).resolve() / "ascend" / "trial"
    shutil.rmtree(work, ignore_errors=True)  # a failed trial leaves it, for the sake of its logs
    losses = backends.trial_step(config, samples, work)
    shutil.rmtree(work, ignore_errors=True)
    return losses


def _score_on_reference(
    keys: dict[str, str], settings: dict[str, Any], texts: list[tuple[list[int], int]], vocab_limit: int
) -> list[Reference]:
    """For each text, this many of its last tokens."""
    sampling = Sampling(max_new_tokens=0, top_logprobs=1)
    requests = [Request(tokens, sampling, score_from=len(tokens) - count) for tokens, count in texts]
    with TemporaryDirectory() as folder:  # the CPU follows config.json alone
        write_json(Path(folder) / "config.json", settings)
        config = load_config(None, keys | REFERENCE_KEYS | {"pretrained_model_dir": folder})
        with closing(backends.get_device("CPU").load(config, vocab_limit)) as reference:
            scored = [events[0].prompt_logprobs for events in _events(reference, requests).values()]
    return [Reference([logprob for logprob, _ in each], [top[0][1] for _, top in each]) for each in scored]


def _in_another_process(call: Callable[[], T]) -> T:
    """MindSpore keeps to one device, and MindFormers to one mode, for the life of a process."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        on_ctrl_c = signal.signal(signal.SIGINT, signal.SIG_IGN)  # the child inherits this, and so prints no traceback
        result = pool.submit(call)
        signal.signal(signal.SIGINT, on_ctrl_c)
        try:
            return result.result()
        except BrokenExecutor:
            raise JobError("a process of the test was killed, which often means that memory ran out") from None
        except KeyboardInterrupt:
            for child in active_children():
                child.kill()
            raise


def _compare(pairs: list[tuple[Scores, Reference]]) -> tuple[bool, str]:
    differences = np.concatenate([np.subtract(ours.logprobs, theirs.logprobs) for ours, theirs in pairs])
    mean = np.abs(differences).mean()
    text = f"{len(differences)} log-probabilities differ by {mean:.3f} on average (at most {MAX_MEAN_DIFFERENCE})"
    shortfalls = [np.subtract(theirs.best, theirs.logprobs).max() for ours, theirs in pairs if ours.were_generated]
    if shortfalls:
        text += f"; the worst token is {max(shortfalls):.3f} behind the best (at most {MAX_SHORTFALL})"
    return bool(mean <= MAX_MEAN_DIFFERENCE and max(shortfalls, default=0) <= MAX_SHORTFALL), text


def _compare_losses(losses: list[float], references: list[Reference]) -> tuple[bool, str]:
    """The step must change the loss. So small a step can be lost in bfloat16's noise, so it need not lower it."""
    (before, after), expected = losses, -np.concatenate([each.logprobs for each in references]).mean()
    passed = abs(before - expected) <= MAX_MEAN_DIFFERENCE and after != before and after < before + MAX_MEAN_DIFFERENCE
    return bool(passed), f"the loss is {before:.4f} (the reference's is {expected:.4f}), and {after:.4f} after a step"


def _header(config: Config, spec: ModelSpec, on_ascend: bool, workers: int) -> list[str]:
    packages = [f"mindlaunch {__version__}", *map(_installed, ("mindspore", "mindformers", "transformers"))]
    device = f"{workers} x {backends.describe_card()}" if on_ascend else "CPU"
    dtype = config.model.settings.compute_dtype or "default"
    return [
        f"{', '.join(packages)}, Python {platform.python_version()} on {platform.machine()}",
        f"device: {device}; compute_dtype: {dtype}{'; use_legacy' * config.use_legacy}",
        f"model: {spec.family}, {spec.layers} layers of {spec.hidden_size}, {spec.dtype}, {spec.rope.rope_type} rope",
    ]


def _installed(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"no {package}"
