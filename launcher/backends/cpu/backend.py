"""Loading a checkpoint: as an engine, or as a MindSpore network."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from launcher.backends.cpu.plan import GB, Dtypes, Plan, weight_bytes
from launcher.backends.cpu.runtime import start_mindspore
from launcher.checkpoint.adapter import Adapter, Merged
from launcher.checkpoint.job_model import open_model
from launcher.checkpoint.weights import Weights
from launcher.config import Config, load_config
from launcher.engine.engine import Engine
from launcher.errors import InputError
from launcher.machine import available_memory, uninterrupted, usable_cores
from launcher.models.spec import ModelSpec

if TYPE_CHECKING:
    from launcher.nn.decoder import CausalLM

log = logging.getLogger(__name__)


def load(config: Config, vocab_limit: int | None = None) -> Engine:
    """An engine for the config's model. Ids from `vocab_limit` on, which have no text, are never sampled."""
    spec, stored = open_model(config)
    plan = Plan.make(config, spec, stored)
    weights = _with_adapter(config, spec, stored, plan.dtypes)
    if config.cpu.kernels == "mindspore":
        start_mindspore(plan.threads)
        from launcher.backends.cpu.reference_model import ReferenceModel

        reference = ReferenceModel(spec, weights, plan.limits.blocks)
        log.info("Loaded %s in float32: MindSpore's own operators", spec.family)
        return Engine(reference, plan.limits, vocab_limit)

    with uninterrupted():
        from launcher.backends.cpu.inference import InferenceKernels
        from launcher.backends.cpu.kernel_model import KernelModel
        from launcher.backends.cpu.kernels.instructions import CPU

    model = KernelModel(InferenceKernels(spec, weights, plan.dtypes, plan.threads), plan.limits.blocks)
    log.info("Loaded %s in %s: %s kernels, %d threads", spec.family, plan.dtypes.storage, CPU.name, plan.threads)
    return Engine(model, plan.limits, vocab_limit)


def load_model(
    source: Config | str | Path, *, kernels: Literal["mindspore", "numba"] = "mindspore", **overrides: Any
) -> "CausalLM":
    """The model as a `mindspore.nn.Cell`. `source` is a config, a folder or a hub id, and `overrides` are config keys.

    By default it runs on MindSpore's operators in float32, and can be trained. `kernels="numba"` is for inference.
    """
    overrides["cpu.kernels"] = kernels
    if isinstance(source, Config):
        config = source.override(overrides)
    else:
        config = load_config(None, {"pretrained_model_dir": str(source), **overrides})
    spec, stored = open_model(config)
    dtypes = Dtypes.choose(config, spec, stored, default="float32")
    if (needed := weight_bytes(spec, dtypes.storage, kernels)) > (memory := available_memory()):
        cause = f"the weights take {needed / GB:.1f} GB in {dtypes.storage}, but {memory / GB:.1f} GB are available"
        raise InputError(cause, stored.path, "use a smaller model, or free some memory")
    weights = _with_adapter(config, spec, stored, dtypes)
    if kernels == "numba":
        from launcher.backends.cpu.inference import InferenceKernels
        from launcher.backends.cpu.kernel_model import kernel_network

        return kernel_network(InferenceKernels(spec, weights, dtypes, config.cpu.threads or usable_cores()))

    from launcher.nn.decoder import CausalLM, load_weights

    network = CausalLM(spec)
    load_weights(network, spec, weights, trainable=True)
    return network


def _with_adapter(config: Config, spec: ModelSpec, weights: Weights, dtypes: Dtypes) -> Weights | Merged:
    if not config.adapter_dir:
        return weights
    return Merged(weights, Adapter.read(Path(config.adapter_dir), spec), dtypes.storage)
