"""What threads, scoring and constraints cost, each timed in turn with a plain `generate` call.

Run `python -m benchmarks.inference.features --tokenizer FOLDER`, with Qwen3's tokenizer.
"""

import argparse
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema

from benchmarks.inference import prepare
from benchmarks.inference.workloads import noise
from launcher import LLM
from launcher.llm import Query
from tests.llm.schemas import SCHEMAS
from tests.models import SMOLLM2

SAMPLED = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}


def compare(title, plain, feature, rounds):
    """Each gets a seeded generator and returns how much work it did. Neither finds the other's prompts cached."""
    rates = [], []
    for number in range(rounds + 1):
        for place, (own, work) in enumerate(zip(rates, (plain, feature), strict=True)):
            start = time.perf_counter()
            own.append(work(random.Random(f"{title} {number} {place}")) / (time.perf_counter() - start))
    first, second = (statistics.median(own[1:]) for own in rates)
    print(f"| {title} | {first:,.1f} | {second:,.1f} | {second / first:.2f} |", flush=True)


def tokens(answers):
    return sum(len(answer.token_ids) for answer in answers)


def threads(llm, name, rounds):
    def prompts(rng):
        return [noise(rng, 32) for _ in range(16)]

    def answer(batch):
        return tokens(llm.generate(batch, max_new_tokens=32, ignore_eos=True))

    with ThreadPoolExecutor(16) as pool:
        title = f"{name}: 16 threads, tokens/s"
        compare(title, lambda rng: answer(prompts(rng)), lambda rng: sum(pool.map(answer, prompts(rng))), rounds)


def scoring(llm, name, rounds):
    def texts(rng):
        start = noise(rng, 300)
        return [start + noise(rng, 20) for _ in range(16)]

    def generate(rng):
        return len(llm.generate(texts(rng), max_new_tokens=1))

    compare(
        f"{name}: scoring 16 texts that share 300 tokens, texts/s",
        generate,
        lambda rng: len(llm.score(texts(rng))),
        rounds,
    )


def constraints(llm, name, rounds):
    """No answer can end early and thin the batch. Nearly every token is inside a string, and needs a mask."""

    def answer(rng, **settings):
        return tokens(llm.generate([noise(rng, 8) for _ in range(16)], max_new_tokens=48, **SAMPLED, **settings))

    schema = {"type": "array", "items": {"type": "string"}, "minItems": 100}
    compare(f"{name}: json_schema, tokens/s", answer, lambda rng: answer(rng, json_schema=schema), rounds)


def validity(llm):
    settings = {"temperature": 1, "max_new_tokens": 96, "num_return_sequences": 50}
    queries = (Query(f"Answer in JSON: {schema}", settings=settings | {"json_schema": schema}) for schema in SCHEMAS)
    valid = cut = 0
    for query, answers in llm.complete(queries):
        for answer in answers:
            if answer.finish_reason == "length":
                cut += 1
            else:
                checker = jsonschema.FormatChecker()
                jsonschema.validate(json.loads(answer.text), query.settings["json_schema"], format_checker=checker)
                valid += 1
    print(f"SmolLM2 at temperature 1, over {len(SCHEMAS)} schemas: {valid} answers valid, {cut} cut for length")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.inference.features", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokenizer", default="Qwen/Qwen3-0.6B", help="a folder or hub id with Qwen3's tokenizer")
    parser.add_argument("--work", type=Path, default=prepare.WORK)
    parser.add_argument("--validity", action="store_true", help="check 1,000 constrained answers instead")
    options = parser.parse_args()
    if options.validity:
        with LLM(SMOLLM2) as llm:
            return validity(llm)
    print("| Feature | Plain | With it | Ratio |\n|---|---|---|---|")
    # Random weights repeat themselves, which would flatter speculation.
    with LLM(prepare.model_folder("Q06", options.tokenizer, options.work), cpu={"speculation": False}) as llm:
        for feature in (threads, scoring, constraints):
            feature(llm, "Q06", options.rounds)
    with LLM(SMOLLM2) as llm:
        for feature in (threads, scoring):
            feature(llm, "SmolLM2", options.rounds)
    return None


main()
