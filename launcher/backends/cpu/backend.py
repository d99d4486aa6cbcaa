"""Loading a checkpoint into the decoder, and the decoder into the engine."""

import logging
from collections.abc import Mapping
from pathlib import Path
from threading import Lock

import mindspore
import numpy as np

from launcher.backends.cpu.decoder import Decoder
from launcher.backends.cpu.plan import Plan
from launcher.checkpoint.adapter import Adapter, Merged
from launcher.checkpoint.job_model import open_model
from launcher.config import Config
from launcher.engine.batch import Batch, Span
from launcher.engine.engine import Engine
from launcher.models.spec import ModelSpec

log = logging.getLogger(__name__)

_ONE_PASS_AT_A_TIME = Lock()
"""A pass uses every core, and Numba's fallback thread pool aborts the process if two threads enter it."""


class CpuModel:
    def __init__(self, decoder: Decoder, vocab_size: int) -> None:
        self._decoder, self._vocab_size = decoder, vocab_size
        self.free_rows = decoder.operators.free_rows

    def forward(self, batch: Batch) -> np.ndarray:
        with _ONE_PASS_AT_A_TIME:
            logits = self._decoder(batch)
        if logits is None:
            return np.empty((0, self._vocab_size), np.float32)
        return (logits if isinstance(logits, np.ndarray) else logits.asnumpy().copy())[:, : self._vocab_size]


def load(config: Config, vocab_limit: int | None = None) -> Engine:
    """An engine for the config's model. Ids from `vocab_limit` on, which have no text, are never chosen."""
    spec, weights = open_model(config)
    plan = Plan.make(config, spec, weights)
    mindspore.set_context(mode=mindspore.PYNATIVE_MODE)
    build = _with_kernels if config.cpu.kernels == "numba" else _with_stock_operators
    adapted = Merged(weights, Adapter.read(Path(config.adapter_dir), spec)) if config.adapter_dir else weights
    return Engine(build(spec, adapted, plan), plan.limits, vocab_limit)


def _with_kernels(spec: ModelSpec, weights: Mapping[str, np.ndarray], plan: Plan) -> CpuModel:
    from launcher.backends.cpu.fused import FusedOperators
    from launcher.backends.cpu.kernels.compiler import announcing_compilation
    from launcher.backends.cpu.kernels.instructions import CPU

    with announcing_compilation(), _ONE_PASS_AT_A_TIME:
        operators = FusedOperators(spec, plan.limits.blocks, plan.storage, plan.arithmetic, plan.threads)
        decoder = Decoder(spec, weights, operators)
        decoder(Batch([Span([0], 0, [0], logit_rows=1)]))  # compiles the remaining kernels now, and not mid-answer
    log.info("Loaded %s in %s: %s kernels, %d threads", spec.family, plan.storage, CPU.name, plan.threads)
    return CpuModel(decoder, spec.vocab_size)


def _with_stock_operators(spec: ModelSpec, weights: Mapping[str, np.ndarray], plan: Plan) -> CpuModel:
    from launcher.backends.cpu.stock import StockOperators, use_cpu

    use_cpu(plan.threads)
    decoder = Decoder(spec, weights, StockOperators(spec, plan.limits.blocks))
    log.info("Loaded %s in float32: stock MindSpore operators, %d threads", spec.family, plan.threads)
    return CpuModel(decoder, spec.vocab_size)
