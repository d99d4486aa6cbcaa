"""Every command and Python entry point on an input and on one ten times its size, start-up included.

python -m benchmarks.scaling [WORD...]

With words, only the entry points whose names hold one of them. The model is tiny, so that the time is that of the code
around it. Nothing should take more than ten times as long. The kernels are compiled before anything is timed.
"""

import asyncio
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from openpyxl import Workbook

from benchmarks.server.client import in_clients, ours, post, started
from tests.commands import COMMAND, environment
from tests.models import write_model, write_tokenizer

WORDS = " ".join(topics.values()).split()
ROWS, PROMPTS, LAYERS, TOKENS = 5000, 300, 4, 100
TRAIN = """
pretrained_model_dir: model
train_dataset:
  data_loader:
    data_files: rows.jsonl
    handler: [{type: AlpacaInstructDataHandler, seq_length: 1024}, {type: PackingHandler}]
"""
PREDICT = "{pretrained_model_dir: model, predict_data: prompts.txt, generation_config: {max_new_tokens: 8}}"
MIXTURE = """
pretrained_model_dir: model
train_dataset:
  data_loader:
    sources: [{data_files: chats.jsonl}, {data_files: rows.jsonl, repeat: 1.5}]
    handler: [{type: deduplicate}, {type: ChatDataHandler, seq_length: 4096}]
"""
SCHEMA = {"type": "object", "properties": {"topic": {"enum": ["syntax", "types"]}}, "required": ["topic"]}
TABLE = {
    "pretrained_model_dir": "model",
    "predict_data": "table.xlsx",
    "prompt_template": "Classify this.\n{{ subject }}\n{{ body }}",
    "save_file": "labelled.xlsx",
    "generation_config": {"max_new_tokens": 8, "json_schema": SCHEMA},
}
LORA = (
    "--run_mode finetune --lora.rank 4 --epochs 1 --train_dataset.data_loader.data_files few.jsonl --output_dir tuned"
)
PYTHON = "from launcher import *; prompts = open('prompts.txt').read().splitlines(); "
NETWORK = PYTHON + "from mindspore import Tensor; ids = Tensor([[5] * 64] * (len(prompts) // 30)); "
SERVE = "serve"
CASES = {
    "run MODEL --prompt": "run model --prompt PROMPT --max-tokens 8",
    "run: predict": "run --config predict.yaml",
    "run: predict, int4": "run --config predict.yaml --quantization int4 --output_dir int4",
    "run: predict, a workbook and a schema": "run --config table.yaml",
    "run: predict, an OpenAI Batch file": "run model --predict_data requests.jsonl --save_file responses.jsonl",
    "chat": "chat model --max-tokens 8",
    "serve": SERVE,
    "run: eval": "run --config train.yaml --run_mode eval --train_dataset.data_loader.data_files few.jsonl "
    "--output_dir evaluated",
    "run: preprocess": "run --config train.yaml --run_mode preprocess --output_dir prepared",
    "run: preprocess, two sources": "run --config mixture.yaml --run_mode preprocess --output_dir mixed",
    "run: finetune": f"run --config train.yaml {LORA}",
    "check": "check --config train.yaml --run_mode preprocess",
    "data preview": "data preview --config train.yaml",
    "submit --dry-run": "submit --config predict.yaml --output_dir queued --dry-run",
    "tokenizer check": "tokenizer check deep",
    "tokenizer show": "tokenizer show model TEXT",
    "tokenizer encode": "tokenizer encode model --input corpus.txt --output ids.txt",
    "tokenizer add": "tokenizer add deep TOKENS --output added",
    "tokenizer export": "tokenizer export added --output exported",
    "export gguf": "export gguf deep --output model.gguf",
    "export merged": f"export merged --config train.yaml {LORA} --output merged",
    "export mindformers": "export mindformers --config train.yaml --run_mode finetune --output stock",
    "LLM.generate": PYTHON + "LLM('model').generate(prompts, max_new_tokens=8)",
    "LLM.stream": PYTHON + "list(LLM('model').stream('Hi', max_new_tokens=len(prompts), ignore_eos=True))",
    "LLM.submit": PYTHON + "m = LLM('model'); [g.result() for g in [m.submit(p, max_new_tokens=8) for p in prompts]]",
    "LLM.score": PYTHON + "LLM('model').score(prompts)",
    "load_model": NETWORK + "load_model('model')(ids).asnumpy()",
    "load_model, numba": NETWORK + "load_model('model', kernels='numba')(ids).asnumpy()",
    "build_tokenizer": PYTHON + "build_tokenizer('model')(prompts, padding=True, return_tensors='ms')",
    "build_dataset": PYTHON + "build_dataset(load_config('train.yaml'))",
    "build_dataloader": PYTHON + "list(build_dataloader(load_config('train.yaml')))",
}
COMPILING = ("run: predict", "run: predict, int4", "run: eval", "run: finetune")


def text(words):
    start = random.randrange(len(WORDS) - words)
    return " ".join(WORDS[start : start + words])


def chat(turns):
    return [{"role": ("user", "assistant")[turn % 2], "content": text(15)} for turn in range(turns)]


def write_inputs(folder, scale):
    write_model(write_tokenizer(folder / "model"), max_position_embeddings=32768)
    write_model(
        write_tokenizer(folder / "deep"), num_hidden_layers=LAYERS * scale, hidden_size=512, intermediate_size=2048
    )
    rows = [json.dumps({"instruction": text(15), "output": text(40)}) for _ in range(ROWS * scale)]
    requests = (
        {"custom_id": str(number), "body": {"messages": chat(1), "max_tokens": 8}} for number in range(PROMPTS * scale)
    )
    workbook = Workbook()
    for row in [("subject", "body"), *((text(3), text(12)) for _ in range(PROMPTS * scale))]:
        workbook.active.append([f"The {cell}" if " " in cell else cell for cell in row])  # so that none is a formula
    workbook.save(folder / "table.xlsx")
    files = {
        "chats.jsonl": [json.dumps({"messages": chat(4)}) for _ in rows],
        "requests.jsonl": map(json.dumps, requests),
        "rows.jsonl": rows,
        "few.jsonl": rows[: 20 * scale],
        "corpus.txt": [text(100) for _ in rows],
        "prompts.txt": [text(15) for _ in range(PROMPTS * scale)],
        "train.yaml": [TRAIN],
        "predict.yaml": [PREDICT],
        "mixture.yaml": [MIXTURE],
        "table.yaml": [json.dumps(TABLE)],
    }
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines) + "\n")


def serve(folder):
    """Eight clients send the requests of the Batch file."""

    async def ask(line):
        reader, writer = await post(port, "/v1/chat/completions", json.loads(line)["body"])
        assert (await reader.read()).startswith(b"HTTP/1.1 200")
        writer.close()

    with started(ours(folder / "model")) as (port, _):
        asyncio.run(in_clients(8, ask, (folder / "requests.jsonl").read_text().splitlines()))


def run(case, folder, scale):
    if case == SERVE:
        serve(folder)
        return
    fillers = {
        "TEXT": [f"Say {text(500 * scale)}"],
        "PROMPT": [f"Say {text(50 * scale)}"],
        "TOKENS": [f"<new{number}>" for number in range(TOKENS * scale)],
    }
    argv = [*COMMAND, *(part for word in case.split() for part in fillers.get(word, [word]))]
    argv = [sys.executable, "-c", case] if case.startswith(PYTHON) else argv
    messages = "".join(f"Say {text(8)}\n" for _ in range(10 * scale))
    done = subprocess.run(argv, cwd=folder, env=environment(), input=messages, capture_output=True, text=True)
    assert done.returncode == 0, (case, done.stderr)


def seconds(case, folder, scale):
    start = time.perf_counter()
    run(case, folder, scale)
    return time.perf_counter() - start


def main():
    random.seed(0)
    cases = {name: case for name, case in CASES.items() if any(word in name for word in sys.argv[1:] or [""])}
    with tempfile.TemporaryDirectory() as scratch:
        folders = {scale: Path(scratch, str(scale)) for scale in (1, 10)}
        for scale, folder in folders.items():
            write_inputs(folder, scale)
        warm_up = shutil.copytree(folders[1], Path(scratch, "warm-up"))
        for name in COMPILING:
            run(CASES[name], warm_up, 1)
        print("| Entry point | Seconds | On ten times the input |\n|---|---|---|")
        for name, case in cases.items():
            times = [f"{seconds(case, folder, scale):.1f}" for scale, folder in folders.items()]
            print(f"| `{name}` | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main()
