"""What is timed. Each round draws new prompts, so that no engine answers from a cache of the round before."""

import inspect
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from launcher import build_tokenizer
from tests.models import SMOLLM2
from tests.references.record_decoder import PROMPTS


@dataclass(frozen=True)
class Workload:
    title: str
    model: str
    calls: Callable
    """From a source of randomness to a list of (prompts, new tokens of each), which run one after another."""
    peers: tuple[str, ...]
    measure: str = "seconds"
    """Or "decode": tokens per second after the first. Or "prefill": prompt tokens per second. Or "rate": new tokens."""
    sampled: bool = False


def noise(rng, length):
    return rng.choices(range(1000, 30000), k=length)


def batch(count, length, new):
    return lambda rng: [([noise(rng, length) for _ in range(count)], [new] * count)]


def shared(rng):
    """The common part goes first by itself, since OpenVINO shares nothing among prompts that arrive together."""
    system = noise(rng, 512)
    return [([system + noise(rng, 1)], [1]), ([system + noise(rng, 32) for _ in range(32)], [64] * 32)]


def same_long_prompt(rng):
    """Only the tokens after the first are timed, so every engine may keep this prompt in its cache."""
    return batch(1, 4096, 48)(random.Random(0x4096))


def mixed(rng):
    """32 prompts, with lengths in and out spread evenly on a log scale."""
    order = random.Random(0).sample(range(32), 32)
    prompts = [noise(rng, round(16 * 64 ** (place / 31))) for place in order]
    return [(prompts, [round(8 * 32 ** (place / 31)) for place in range(32)])]


@cache
def chat_ids(text):
    messages = [{"role": "user", "content": text}]
    tokenizer = build_tokenizer(SMOLLM2)
    return tokenizer.encode(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))


def edits(rng):
    """Prose and code from Python's standard library, with a request that keeps most of it."""
    import heapq
    import sched
    import shutil
    import statistics
    import textwrap

    prose = [heapq.__about__[1500:2300], sched.__doc__[:800], inspect.getdoc(statistics.median_grouped)[:800]]
    code = [inspect.getsource(function) for function in (textwrap.shorten, textwrap.indent, shutil.copy)]
    texts = [f"Fix any spelling mistakes in this text, and change nothing else:\n\n{text}" for text in prose[:2]]
    texts += [f"Quote this passage word for word:\n\n{prose[2]}"]
    texts += [f"Rename this function to `helper` and show the whole code:\n\n```python\n{text}```" for text in code]
    return [([chat_ids(f"Request {rng.randrange(10**6)}. {text}")], [128]) for text in texts]


def open_ended(rng):
    return [([chat_ids(text)], [96]) for text in PROMPTS[1:3] + PROMPTS[6:8] + PROMPTS[14:18]]


EVERYONE = ("OpenVINO", "llama.cpp", "transformers")
FASTEST = ("OpenVINO", "llama.cpp")
WORKLOADS = {
    "batch": Workload("32 prompts of 128 tokens, 64 new", "Q06", batch(32, 128, 64), (*EVERYONE, "held to AVX2")),
    "mixed": Workload("32 prompts of mixed lengths, sampled", "Q06", mixed, ("OpenVINO",), sampled=True),
    "shared": Workload("32 prompts that share 512 tokens", "Q06", shared, ("OpenVINO",)),
    "prefill": Workload(
        "Prefill of 512 tokens", "Q06", lambda rng: batch(1, 512, 1)(rng) + batch(1, 512, 1)(rng), EVERYONE, "prefill"
    ),
    "long-prefill": Workload("Prefill of 4,096 tokens", "Q06", batch(1, 4096, 1), FASTEST, "prefill"),
    "stream": Workload("One stream at context 16", "Q06", batch(1, 16, 64), EVERYONE, "decode"),
    "long-stream": Workload("One stream at context 4,096", "Q06", same_long_prompt, FASTEST, "decode"),
    "edits": Workload(
        "SmolLM2 edits or quotes a passage", "SmolLM2", edits, ("llama.cpp", "llama.cpp with lookup"), "rate"
    ),
    "open": Workload("SmolLM2 on open-ended prompts", "SmolLM2", open_ended, ("llama.cpp", "speculation off"), "rate"),
    "4b-prefill": Workload("Q4B, prefill of 512 tokens", "Q4B", batch(1, 512, 1), (), "prefill"),
    "4b-stream": Workload("Q4B, one stream at context 16", "Q4B", batch(1, 16, 24), (), "decode"),
}
