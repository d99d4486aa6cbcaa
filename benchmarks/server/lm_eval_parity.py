"""lm-evaluation-harness scores a multiple-choice task through our server, and with its own transformers backend.

Run `python -m benchmarks.server.lm_eval_parity [LM_EVAL]`. LM_EVAL is the harness's command, from `lm_eval[api,hf]`,
which may be in another environment. It fails if a choice's log-likelihood or greedy flag differs.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.server.client import ours, started

MODEL, TOLERANCE = "HuggingFaceTB/SmolLM2-135M-Instruct", 1e-3
QUESTIONS = [
    ("The capital of Japan is", ["Tokyo", "Lisbon", "a kind of soup"]),
    ("Question: What do bees make?\nAnswer:", ["honey", "steel bridges", "noise, mostly"]),
    ("12 + 30 =", ["42", "1230", "-7.5"]),
    ("中国的首都是", ["北京", "一只猫", "🙂"]),
    ("Mia put the kettle on, waited until it boiled, and took a cup. " * 4 + "Then she made", ["tea", "a canoe", "I"]),
]


def write_task(folder):
    rows = [{"question": question, "choices": choices} for question, choices in QUESTIONS]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {
        "task": "parity",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "parity.yaml").write_text(json.dumps(task))


def scores(lm_eval, folder, backend, arguments):
    """For each choice of each question, its log-likelihood and whether greedy decoding would write it."""
    task = ["--tasks", "parity", "--include_path", folder, "--log_samples", "--output_path", folder / backend]
    model = ["--model", backend, "--model_args", arguments, "--device", "cpu", "--batch_size", "4"]
    subprocess.run([lm_eval, *model, *task], check=True)
    (samples,) = (folder / backend).glob("*/samples_*.jsonl")
    rows = sorted(map(json.loads, samples.read_bytes().splitlines()), key=lambda row: row["doc_id"])
    return [(float(score), str(is_greedy)) for row in rows for score, is_greedy in row["filtered_resps"]]


def main(folder, lm_eval="lm_eval"):
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    write_task(folder)
    with started([*ours(model), "--dtype", "float32"]) as (port, _):
        url = f"http://127.0.0.1:{port}/v1/completions"
        served = scores(lm_eval, folder, "local-completions", f"model={model},base_url={url}")
    pairs = list(zip(served, scores(lm_eval, folder, "hf", f"pretrained={model},dtype=float32"), strict=True))
    difference = max(abs(mine[0] - theirs[0]) for mine, theirs in pairs)
    print(f"{len(pairs)} choices; the largest difference in log-likelihood is {difference:.1e}")
    assert difference < TOLERANCE and all(mine[1] == theirs[1] for mine, theirs in pairs)


with tempfile.TemporaryDirectory() as scratch:
    main(Path(scratch), *sys.argv[1:])
