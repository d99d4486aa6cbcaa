"""Streamed chat completions on SmolLM2-360M in 16 bits: our server, llama-server and `LLM.generate`, in turn.

Run `python -m benchmarks.server.speed ALPACA.json LLAMA_SERVER`. Build llama-server on this machine, since a
packaged one is not compiled for its CPU.
"""

import argparse
import asyncio
import json
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.inference import prepare
from benchmarks.server.client import events, in_clients, ours, post, started
from launcher import LLM
from launcher.checkpoint.folder import find_folder

MODEL, NEW_TOKENS = "HuggingFaceTB/SmolLM2-360M-Instruct", 48


async def ask(port, prompt):
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": NEW_TOKENS, "temperature": 0}
    body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    start = time.perf_counter()
    reader, writer = await post(port, "/v1/chat/completions", body)
    await reader.readuntil(b"data: ")  # both servers send their first chunk with the first token
    first = time.perf_counter() - start
    usage = events(await reader.read())[-1]["usage"]
    writer.close()
    return first, usage["completion_tokens"]


def over_http(port, clients, prompts):
    firsts, counts = zip(*asyncio.run(in_clients(clients, partial(ask, port), prompts)), strict=True)
    return sum(counts), statistics.median(firsts)


def in_process(llm, clients, prompts):
    llm.max_num_seqs = clients
    answers = llm.generate(prompts, max_new_tokens=NEW_TOKENS, ignore_eos=True)
    return sum(len(answer.token_ids) for answer in answers), float("nan")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.server.speed", description=__doc__)
    parser.add_argument("alpaca", type=Path)
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("--clients", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    unused = (f"{row['instruction']}\n{row['input']}".strip() for row in json.loads(options.alpaca.read_text()))
    folder = find_folder(MODEL, weights=True)
    prepare.WORK.mkdir(parents=True, exist_ok=True)
    gguf = prepare.gguf(folder, "SmolLM2-360M", "16-bit", prepare.WORK)
    print("| Clients | Engine | Tokens/s | Median time to first token, s |\n|---|---|---|---|")
    for clients in options.clients:
        peer = [options.llama_server, "-m", gguf, "-t", options.threads, "-np", clients, "-c", 512 * clients]
        peer += ["--threads-http", clients + 2]
        with ExitStack() as stack:
            commands = {"mindlaunch serve": [*ours(folder), "--cpu.threads", options.threads], "llama-server": peer}
            engines = {name: partial(over_http, stack.enter_context(started(c))[0]) for name, c in commands.items()}
            llm = stack.enter_context(LLM(folder, cpu={"threads": options.threads}))
            engines["LLM.generate"] = partial(in_process, llm)
            runs = defaultdict(list)
            for engine in engines.values():
                engine(2, ["Hi", "Hello"])
            for _ in range(options.rounds):
                prompts = [next(unused) for _ in range(max(2 * clients, 48) if clients < 64 else clients)]
                for name, engine in engines.items():
                    start = time.perf_counter()
                    tokens, first = engine(clients, prompts)
                    runs[name].append((tokens / (time.perf_counter() - start), first))
        for name, own in runs.items():
            rate, first = map(statistics.median, zip(*own, strict=True))
            print(f"| {clients} | {name} | {rate:.0f} | {first:.2f} |", flush=True)


main()
