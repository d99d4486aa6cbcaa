"""What is timed. Each round draws new tokens and new lengths, so that no engine is tuned to one shape."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

from launcher import build_tokenizer
from tests.models import SMOLLM2
from tests.references.record_decoder import PROMPTS

PRECISIONS = ("16-bit", "int8", "int4")


@dataclass(frozen=True)
class Workload:
    rows: dict[str, str]
    """A title for each measure, in tokens per second: of the "prefill", of "decode" after it, or of the "whole" job."""
    model: str
    calls: Callable
    """From a source of randomness to a list of (prompts, new tokens of each), which run one after another."""
    peers: tuple[str, ...]
    precisions: tuple[str, ...] = PRECISIONS
    sampled: bool = False
    shares_prefix: bool = False
    settings: dict = field(default_factory=dict)
    """For mindlaunch."""


def noise(rng, length):
    return rng.choices(range(1000, 30000), k=length)


def about(rng, length):
    return round(length * rng.uniform(0.9, 1.1))


def equal(rng):
    length, new = about(rng, 128), about(rng, 64)
    return [([noise(rng, length) for _ in range(32)], [new] * 32)]


def mixed(rng):
    """32 prompts. Lengths in and out are drawn on a log scale, one from each 32nd of their range."""

    def lengths(least, most):
        return rng.sample([round(least * (most / least) ** ((part + rng.random()) / 32)) for part in range(32)], 32)

    return [([noise(rng, length) for length in lengths(16, 1024)], lengths(8, 256))]


def shared(rng):
    """The common part goes first by itself, since OpenVINO shares nothing among prompts that arrive together."""
    system, own, new = noise(rng, about(rng, 512)), about(rng, 32), about(rng, 64)
    return [([system + noise(rng, 1)], [1]), ([system + noise(rng, own) for _ in range(32)], [new] * 32)]


def short(prefills, new):
    """Prompts of about 512 tokens that are only read, then a short one that is answered."""
    return lambda rng: [*(([noise(rng, about(rng, 512))], [1]) for _ in range(prefills)), ([noise(rng, 16)], [new])]


def long(rng):
    return [([noise(rng, rng.randrange(4000, 4200))], [48])]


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
    return [([chat_ids(text)], [96]) for text in rng.sample(PROMPTS[1:3] + PROMPTS[6:8] + PROMPTS[14:18], 4)]


def short_rows(model):
    return {f"{model}prefill of 512 tokens": "prefill", f"{model}one stream at context 16": "decode"}


FASTEST = ("OpenVINO", "llama.cpp")
UNQUANTIZED, QUANTIZED = PRECISIONS[:1], PRECISIONS[1:]
WORKLOADS = {
    "batch": Workload(
        {"32 prompts of 128 tokens, 64 new": "whole"}, "Q06", equal, (*FASTEST, "our int8"), sampled=True
    ),
    "mixed": Workload({"32 prompts of mixed lengths": "whole"}, "Q06", mixed, ("OpenVINO",), sampled=True),
    "shared": Workload({"32 prompts that share 512 tokens": "whole"}, "Q06", shared, ("OpenVINO",), shares_prefix=True),
    "short": Workload(short_rows(""), "Q06", short(2, 128), (*FASTEST, "transformers", "our int8")),
    "long": Workload(
        {"prefill of 4,096 tokens": "prefill", "one stream at context 4,096": "decode"}, "Q06", long, FASTEST
    ),
    "edits": Workload(
        {"SmolLM2 edits or quotes a passage": "whole"}, "SmolLM2", edits, ("llama.cpp", "llama.cpp with lookup")
    ),
    "open": Workload(
        {"SmolLM2 on open-ended prompts": "whole"}, "SmolLM2", open_ended, ("llama.cpp", "speculation off")
    ),
    "draft": Workload(
        {"SmolLM2-360M on open-ended prompts, `draft: int4`": "whole"},
        "SmolLM2-360M",
        open_ended,
        ("llama.cpp", "no draft"),
        UNQUANTIZED,
        settings={"cpu.draft": "int4"},
    ),
    "4b": Workload(short_rows("Q4B, "), "Q4B", short(1, 32), ("llama.cpp", "our int8"), QUANTIZED),
    "moe": Workload(short_rows("Qwen3-MoE, "), "Qwen3-MoE", short(1, 64), ("llama.cpp",), QUANTIZED),
    "moe-batch": Workload(
        {"Qwen3-MoE, 32 prompts": "whole"}, "Qwen3-MoE", equal, ("llama.cpp",), QUANTIZED, sampled=True
    ),
    "qwen3.5": Workload(short_rows("Qwen3.5, "), "Qwen3.5", short(1, 64), ("llama.cpp",)),
    "qwen3.5-batch": Workload({"Qwen3.5, 32 prompts": "whole"}, "Qwen3.5", equal, ("llama.cpp",), sampled=True),
} | {
    name.lower().replace(" ", ""): Workload(short_rows(f"{name}, "), name, short(2, 64), (), PRECISIONS[:2])
    for name in ("GLM4", "Gemma 3", "Phi-4", "SmolLM3")
}
