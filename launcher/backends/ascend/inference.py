"""Loading a model onto the cards, and sizing its KV cache."""

import logging
from contextlib import AbstractContextManager
from typing import Any

import mindspore

from launcher.backends.ascend import followers, host, runtime
from launcher.backends.ascend.inference_plan import NUM_BLOCKS, InferencePlan, blocks_for
from launcher.backends.ascend.legacy.backend import LegacyBackend
from launcher.backends.ascend.legacy.generation import replay
from launcher.backends.ascend.memory import GIB, MEMORY_UTILIZATION, memory_limit
from launcher.backends.ascend.network import load_legacy_network, load_network
from launcher.backends.ascend.runner import ModelRunner, top_logits
from launcher.backends.ascend.staging import stage_model
from launcher.config import Config
from launcher.engine.batch import Batch, Span
from launcher.engine.engine import Engine
from launcher.engine.scheduler import MAX_SCORED_ROWS, Limits
from launcher.engine.types import Backend
from launcher.errors import InputError

log = logging.getLogger(__name__)

MAX_NUM_BATCHED_TOKENS = 2048


def load(config: Config, vocab_limit: int) -> Backend:
    plan = InferencePlan.make(config, host.worker_count())
    others = plan.degrees.model_parallel - 1
    if others and host.rank():  # a script that makes an LLM under msrun goes on in rank 0 only
        follow(config)
        raise SystemExit(0)
    with _started(config, plan) as theirs:
        if config.use_legacy:
            return LegacyBackend(load_legacy_network(theirs), plan, vocab_limit, followers.Followers.accept(others))
        runner, limits = _load_runner(theirs, plan)
        runner.followers = followers.Followers.accept(others)
    log.info("KV cache: %s tokens; context: %s", f"{limits.blocks * plan.block_size:,}", f"{limits.context_length:,}")
    return Engine(runner, limits, vocab_limit, on_close=runner.close)


def follow(config: Config) -> None:
    """Hold this rank's part of the model, and make the passes that rank 0 makes, until it stops."""
    plan = InferencePlan.make(config, host.worker_count())
    with _started(config, plan, "following rank 0") as theirs:
        if config.use_legacy:
            replay(load_legacy_network(theirs), followers.receive())
            return
        runner, _ = _load_runner(theirs, plan)
        for spans in followers.receive():
            runner.run(Batch([Span(*span) for span in spans]))


def _started(config: Config, plan: InferencePlan, doing: str = "loading the model") -> AbstractContextManager[Any]:
    return runtime.started(config, plan.settings | stage_model(config, plan.model, runtime.work_folder(config)), doing)


def _load_runner(theirs: Any, plan: InferencePlan) -> tuple[ModelRunner, Limits]:
    runner = ModelRunner(load_network(theirs, plan.model), plan.block_size)
    step_tokens = max(MAX_NUM_BATCHED_TOKENS, plan.max_num_seqs)
    num_blocks = plan.num_blocks or _blocks_that_fit(runner, plan, step_tokens)
    runner.allocate_cache(num_blocks)
    for start in (0, 1):  # compiles both graphs now, and not in the middle of an answer
        _dummy_pass(runner, plan, start, tokens=1, num_blocks=1)
    limits = Limits(
        plan.context_length(num_blocks),
        num_blocks,
        plan.max_num_seqs,
        step_tokens,
        speculation=False,
        block_size=plan.block_size,
        is_preallocated=True,
    )
    return runner, limits


def _blocks_that_fit(runner: ModelRunner, plan: InferencePlan, step_tokens: int) -> int:
    """As vLLM does it: run the largest passes on a small cache, and give the cache what their peak leaves free."""
    if not (total := card_memory()):
        log.warning("the card does not report its memory; set %s to size the KV cache", NUM_BLOCKS)
        return plan.settings["model"]["model_config"]["num_blocks"]
    tokens = min(step_tokens, plan.max_context_length)
    runner.allocate_cache(trial_blocks := blocks_for(tokens, plan.block_size))
    mindspore.runtime.reset_peak_memory_stats()
    _dummy_pass(runner, plan, 0, tokens, trial_blocks, texts=step_tokens // tokens)
    _dummy_pass(runner, plan, plan.max_context_length - tokens, tokens, trial_blocks, texts=step_tokens // tokens)
    peak = mindspore.runtime.max_memory_allocated() - trial_blocks * runner.block_bytes
    usable = MEMORY_UTILIZATION * min(total, memory_limit(plan.settings))
    most_useful = plan.max_num_seqs * blocks_for(plan.max_context_length, plan.block_size)
    num_blocks = min(int(usable - peak) // runner.block_bytes, most_useful)
    if plan.degrees.model_parallel > 1:
        num_blocks = int(followers.all_gather([num_blocks]).min())
    if num_blocks * plan.block_size < (needed := plan.seq_length or tokens):
        cause = (
            f"the weights and activations take {peak / GIB:.1f} of the card's {usable / GIB:.1f} usable GB, "
            f"which leaves no room for a KV cache of {needed:,} tokens"
        )
        fix = "split the model over more cards with parallel_config.model_parallel, or lower seq_length"
        raise InputError(cause, "context.max_device_memory", fix)
    return num_blocks


def card_memory() -> int:
    """The total. What is free says little, since MindSpore reserves its whole pool as it starts."""
    properties = mindspore.hal.get_device_properties(mindspore.get_context("device_id"))
    return properties.total_memory if properties else 0


def _dummy_pass(
    runner: ModelRunner, plan: InferencePlan, start: int, tokens: int, num_blocks: int, texts: int = 1
) -> None:
    """Its block tables go round the first `num_blocks` blocks, so that a small cache can stand for long texts."""
    table = [block % num_blocks for block in range(blocks_for(start + tokens, plan.block_size))]
    logit_rows = min(tokens, -(-(MAX_SCORED_ROWS + plan.max_num_seqs) // texts))
    top_logits(runner.run(Batch([Span([0] * tokens, start, table, logit_rows)] * texts)))
