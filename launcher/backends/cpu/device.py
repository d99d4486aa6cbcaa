"""The CPU, as launcher.backends.interface describes a device."""

import math
from collections.abc import Iterator
from pathlib import Path

from launcher.backends.cpu import backend
from launcher.backends.cpu.draft import draft_spec, draft_weights
from launcher.backends.cpu.plan import GB, QUANTIZED, Plan, weight_bytes
from launcher.backends.cpu.recurrent_plan import state_bytes
from launcher.backends.cpu.training.plan import TrainingPlan, find_problems
from launcher.backends.interface import Finding, Trained, TrainingRun, finding
from launcher.checkpoint.adapter import Adapter
from launcher.checkpoint.job_model import open_model, read_spec
from launcher.config import Config
from launcher.engine.types import Backend
from launcher.training.parameters import starting_adapter


def check(config: Config, *, has_weights: bool) -> Iterator[Finding]:
    yield finding("model", lambda: _check_model(config))
    if not config.mode.trains:
        yield finding("size", lambda: _describe_size(config))
    problems = find_problems(config) if config.mode.trains else []
    yield from (Finding("model", problem) for problem in problems)
    yield finding("weights", lambda: _check_weights(config, has_weights))
    if config.cpu.draft and not config.mode.trains:
        yield finding("draft", lambda: _check_draft(config))
    if has_weights and not problems:
        yield finding("memory", lambda: _check_memory(config))


def load(config: Config, vocab_limit: int) -> Backend:
    return backend.load(config, vocab_limit)


def train(config: Config, run: TrainingRun) -> Trained:
    from launcher.backends.cpu.training import job  # imports Numba and the data pipeline

    backend.warn_of_unused_keys(config, {"kernels", "threads", "max_step_tokens"}, "training")
    return job.train(config, run)


def _check_model(config: Config) -> str:
    spec = read_spec(config)
    parameters = sum(map(math.prod, spec.tensor_shapes().values()))
    return f"{spec.family}, {parameters / 1e6:,.1f} million parameters, a context of {spec.context_length:,}"


def _describe_size(config: Config) -> str:
    """It needs only config.json, so it can guide the choice before the weights are downloaded."""
    spec = read_spec(config)
    storages = (spec.dtype or "bfloat16", *QUANTIZED)
    sizes = ", ".join(f"{weight_bytes(spec, storage, 'numba') / GB:,.1f} GB in {storage}" for storage in storages)
    if state := state_bytes(spec):
        sizes += f"; each running request's recurrent state {state / 1e6:,.0f} MB"
    return f"the weights take {sizes}"


def _check_weights(config: Config, has_weights: bool) -> str:
    spec, weights = open_model(config) if has_weights else (read_spec(config), None)
    if config.adapter_dir:
        Adapter.read(Path(config.adapter_dir), spec)
    if weights is None:
        return "not checked: `run` or `submit` will download them"
    return f"{len(weights)} tensors fit config.json"


def _check_draft(config: Config) -> str:
    if config.cpu.draft == "int4":
        return "the model's own int4 copy"
    spec = draft_spec(config, read_spec(config))
    if not Path(str(config.cpu.draft)).is_dir():
        return f"{spec.family}, with the model's tokenizer; its weights are checked as they load"
    return f"{spec.family}, with the model's tokenizer; {len(draft_weights(config, spec))} tensors fit config.json"


def _check_memory(config: Config) -> str:
    spec, weights = open_model(config)
    if config.cluster.scheduler != "local":
        return "not checked: the job runs on other machines"
    if config.mode.trains:
        adapter = starting_adapter(config, spec)
        return f"the weights fit in {TrainingPlan.make(config, spec, weights, adapter, longest=1).dtypes.storage}"
    plan = Plan.make(config, spec, weights)
    return f"the weights fit in {plan.dtypes.storage}, with room for a context of {plan.limits.context_length:,}"
