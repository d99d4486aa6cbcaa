"""Every command and Python entry point on an input and on one ten times its size, start-up included.

python -m benchmarks.scaling

The model is tiny, so that the time is that of the code around it. Nothing should take more than ten times as long.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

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
LORA = (
    "--run_mode finetune --lora.rank 4 --epochs 1 --train_dataset.data_loader.data_files few.jsonl --output_dir tuned"
)
PYTHON = "from launcher import *; prompts = open('prompts.txt').read().splitlines(); "
CASES = {
    "run: predict": "run --config predict.yaml",
    "run: chat": "run --pretrained_model_dir model --config chat.yaml",
    "run: preprocess": "run --config train.yaml --run_mode preprocess --output_dir prepared",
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
    "LLM.score": PYTHON + "LLM('model').score(prompts)",
    "build_dataset": PYTHON + "build_dataset(load_config('train.yaml'))",
    "build_dataloader": PYTHON + "list(build_dataloader(load_config('train.yaml')))",
}


def text(words):
    start = random.randrange(len(WORDS) - words)
    return " ".join(WORDS[start : start + words])


def write_inputs(folder, scale):
    write_model(write_tokenizer(folder / "model"), max_position_embeddings=32768)
    write_model(
        write_tokenizer(folder / "deep"), num_hidden_layers=LAYERS * scale, hidden_size=512, intermediate_size=2048
    )
    rows = [json.dumps({"instruction": text(15), "output": text(40)}) for _ in range(ROWS * scale)]
    files = {
        "rows.jsonl": rows,
        "few.jsonl": rows[: 20 * scale],
        "corpus.txt": [text(100) for _ in rows],
        "prompts.txt": [text(15) for _ in range(PROMPTS * scale)],
        "train.yaml": [TRAIN],
        "predict.yaml": [PREDICT],
        "chat.yaml": ["{run_mode: chat, generation_config: {max_new_tokens: 8}}"],
    }
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines) + "\n")


def seconds(case, folder, scale):
    fillers = {"TEXT": [text(500 * scale)], "TOKENS": [f"<new{number}>" for number in range(TOKENS * scale)]}
    argv = [*COMMAND, *(part for word in case.split() for part in fillers.get(word, [word]))]
    argv = [sys.executable, "-c", case] if case.startswith(PYTHON) else argv
    messages, start = "".join(f"Say {text(8)}\n" for _ in range(10 * scale)), time.perf_counter()
    done = subprocess.run(argv, cwd=folder, env=environment(), input=messages, capture_output=True, text=True)
    assert done.returncode == 0, (case, done.stderr)
    return time.perf_counter() - start


def main():
    random.seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        folders = {scale: Path(scratch, str(scale)) for scale in (1, 10)}
        for scale, folder in folders.items():
            write_inputs(folder, scale)
        print("| Entry point | Seconds | On ten times the input |\n|---|---|---|")
        for name, case in CASES.items():
            times = [f"{seconds(case, folder, scale):.1f}" for scale, folder in folders.items()]
            print(f"| `{name}` | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main()
