"""Data preparation against its peers: whole commands, one after another, caches cold.

    python benchmarks/data.py QWEN3_FOLDER --peers PYTHON

PYTHON is an interpreter that has llamafactory and datatrove, whose pins conflict with ours. Without it, only
MindFormers and `datasets.map` run. The folder needs a tokenizer and config.json only. The corpus is cut from installed
Python sources and from Debian's linux-doc and manpages-zh, and no paragraph of it occurs twice.
"""

import argparse
import compileall
import gzip
import json
import os
import random
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

ROOT = Path(__file__).resolve().parent.parent
MANUALS = [Path("/usr/share/man/zh_CN"), Path("/usr/share/man/zh_TW"), *Path("/usr/share/doc").glob("linux-doc-*/Doc*")]
SOURCES = [Path(sysconfig.get_path("purelib")), Path(sysconfig.get_path("stdlib")), Path("/usr/include")]
SOURCE_SUFFIXES = {".py", ".pyi", ".pyx", ".h", ".hpp", ".md", ".rst"}
DOCUMENT_BYTES, SEQ_LENGTH, ROWS_COMPARED, FEW_ROWS = 4000, 4096, 2000, 50
LONG_TURNS = 500

MAP = """
import sys, datasets, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
rows = datasets.load_dataset("json", data_files=sys.argv[2], split="train")
def encode(batch):
    return tokenizer(["\\n".join(row) for row in zip(*batch.values())], return_attention_mask=False)
rows.map(encode, batched=True, remove_columns=rows.column_names, cache_file_name=sys.argv[3])
"""
MINDFORMERS = f"""
import sys, mindformers
from mindformers.dataset.dataloader.hf_dataloader import HFDataLoader
context = dict(device_target="CPU", mode=1)
mindformers.build_context(dict(context=context, parallel=dict(), use_legacy=False, pretrained_model_dir=sys.argv[1]))
HFDataLoader(path="json", data_files=sys.argv[2], split="train", handler=[
    dict(type="AlpacaInstructDataHandler", seq_length={SEQ_LENGTH}, padding=False, tokenizer=dict(use_fast=True)),
    dict(type="PackingHandler", seq_length={SEQ_LENGTH}, pack_strategy="pack"),
])
"""
LLAMA_FACTORY = f"""
import json, os, sys
from llamafactory.data import get_dataset, get_template_and_fix_tokenizer
from llamafactory.hparams import get_train_args
from llamafactory.model import load_tokenizer
described = dict(file_name=sys.argv[2], formatting="sharegpt", columns=dict(messages="conversations", tools="tools"))
with open("dataset_info.json", "w") as file:
    json.dump(dict(chats=described), file)
model, data, training, *_ = get_train_args(dict(
    model_name_or_path=sys.argv[1], stage="sft", do_train=True, use_cpu=True, template="qwen3", enable_thinking=False,
    dataset="chats", dataset_dir=".", cutoff_len={SEQ_LENGTH}, preprocessing_num_workers=len(os.sched_getaffinity(0)),
    tokenized_path="cache/tokenized", output_dir="cache/saves", report_to="none",
))
loaded = load_tokenizer(model)
template = get_template_and_fix_tokenizer(loaded["tokenizer"], data)
rows = get_dataset(template, model, data, training, "sft", **loaded)["train_dataset"]
with open(sys.argv[2]) as file:
    assert len(rows) == sum(1 for _ in file), "it left rows out"
"""
DATATROVE = """
import sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import MegatronDocumentTokenizer
writer = MegatronDocumentTokenizer("cache/tokens", tokenizer_name_or_path=sys.argv[1] + "/tokenizer.json")
LocalPipelineExecutor([JsonlReader(".", glob_pattern=sys.argv[2]), writer], logging_dir="cache/logs").run()
"""
CHAT = {"type": "ChatDataHandler", "seq_length": SEQ_LENGTH, "padding": False}
HANDLERS = {
    "alpaca": [{"type": "AlpacaInstructDataHandler"}, {"type": "PackingHandler", "seq_length": SEQ_LENGTH}],
    "chats": [CHAT | {"multi_turn": "single"}],  # one unpadded sample for each, which is what LLaMA-Factory makes
    "text": [{"type": "TextDataHandler"}],
}


class Peer(NamedTuple):
    program: str
    target: int
    python: Path | str | None = sys.executable


def documents(more: list[Path]) -> Iterator[str]:
    """Runs of paragraphs that have not been seen before."""
    seen: set[int] = set()
    for folder in (*MANUALS, *SOURCES, *more):
        for path in sorted(folder.rglob("*")):
            if not (path.is_file() and (folder in MANUALS or path.suffix in SOURCE_SUFFIXES)):
                continue
            try:
                text = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()
            except UnicodeDecodeError:
                continue
            held = ""
            for paragraph in text.split("\n\n"):
                if paragraph.strip() and hash(paragraph) not in seen and len(paragraph) < 10 * DOCUMENT_BYTES:
                    seen.add(hash(paragraph))
                    held += paragraph + "\n\n"
                if len(held) > DOCUMENT_BYTES:
                    yield held
                    held = ""
            if held:
                yield held


def alpaca_rows(texts: list[str], chance: random.Random) -> Iterator[dict[str, str]]:
    """Rows of the sizes that Alpaca's have, leaving out text that speaks of a chat template's own tokens."""
    for text in texts:
        while len(text) > 200 and not any(mark in text for mark in ("<|", "think>", "tool_")):
            first = chance.randint(30, 110)
            second = first + chance.choice([0, 0, chance.randint(20, 150)])
            end = second + chance.randint(30, 1350)
            row = {"instruction": text[:first], "input": text[first:second], "output": text[second:end]}
            text = text[end:]
            if row["instruction"].strip() and row["output"].strip():
                yield {name: value.strip() for name, value in row.items()}


def sentences(texts: list[str], chance: random.Random) -> Iterator[str]:
    for text in texts:
        while len(text) > 200 and not any(mark in text for mark in ("<|", "think>", "tool_")):
            end = chance.randint(30, 200)
            if piece := text[:end].strip():
                yield piece
            text = text[end:]


def chat_rows(pieces: Iterator[str], chance: random.Random) -> Iterator[dict[str, object]]:
    """ShareGPT rows of two to four exchanges. Each has a tool of its own, which half of the answers call first."""
    for number, about in enumerate(pieces):
        name, turns = f"look_up_{number}", []
        parameters = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
        for _ in range(chance.randint(2, 4)):
            roles = ["human", *["function_call", "observation"] * chance.randint(0, 1), "gpt"]
            for role in roles:
                if (text := next(pieces, None)) is None:
                    return
                call = {"name": name, "arguments": {"query": text[:40]}}
                turns.append({"from": role, "value": to_json(call) if role == "function_call" else text})
        yield {
            "conversations": turns,
            "tools": to_json([{"name": name, "description": about, "parameters": parameters}]),
        }


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def write_corpus(folder: Path, megabytes: float, rows: int, more: list[Path]) -> None:
    texts, size = [], 0
    for text in documents(more):
        texts.append(text)
        if (size := size + len(text.encode())) >= megabytes * 1e6:
            break
    else:
        sys.exit(f"found only {size / 1e6:.0f} MB of text: install linux-doc and manpages-zh, or add --text-from")
    chance = random.Random(0)
    chance.shuffle(texts)
    distinct: dict[str, None] = {}
    for row in alpaca_rows(texts, chance):
        distinct[to_json(row) + "\n"] = None
        if len(distinct) == rows:
            break
    else:
        sys.exit(f"the text gives only {len(distinct):,} rows: raise --megabytes")
    chats = [to_json(row) + "\n" for row in islice(chat_rows(sentences(texts, chance), chance), rows)]
    if len(chats) < rows:
        sys.exit(f"the text gives only {len(chats):,} chats: raise --megabytes")
    long = enumerate(islice(sentences(texts, chance), 2 * LONG_TURNS))
    turns = [{"from": ("human", "gpt")[number % 2], "value": text} for number, text in long]
    (folder / "long.jsonl").write_text(to_json({"conversations": turns}), encoding="utf-8")
    lines = {
        "alpaca": list(distinct),
        "chats": chats,
        "text": [to_json({"text": text}) + "\n" for text in texts],
    }
    for name, all_lines in lines.items():
        (folder / f"{name}.jsonl").write_text("".join(all_lines), encoding="utf-8")
        (folder / f"{name}-tenth.jsonl").write_text("".join(all_lines[: len(all_lines) // 10]), encoding="utf-8")
        (folder / f"{name}-few.jsonl").write_text("".join(all_lines[:FEW_ROWS]), encoding="utf-8")
    chinese = sum(len(encoded) for text in texts if len(encoded := text.encode()) > 1.2 * len(text))
    print(f"{size / 1e6:.0f} MB of text, {chinese / 1e6:.0f} MB of it in Chinese documents; {rows:,} rows of each kind")


def start(command: list[object], folder: Path) -> psutil.Popen:
    shutil.rmtree(folder / "cache", ignore_errors=True)
    variables = os.environ | {"HF_HOME": str(folder / "cache"), "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT)}
    with (folder / "log").open("w") as log:
        return psutil.Popen(list(map(str, command)), cwd=folder, env=variables, stdout=log, stderr=subprocess.STDOUT)


def finish(process: psutil.Popen, folder: Path) -> None:
    if process.wait():
        sys.exit((folder / "log").read_text()[-3000:])


def seconds(command: list[object], folder: Path) -> float:
    began = time.perf_counter()
    finish(start(command, folder), folder)
    return time.perf_counter() - began


def peer_seconds(peer: Peer, model: Path, folder: Path, name: str, from_tenth: bool) -> tuple[float, str]:
    """With a note if it is an estimate. That counts start-up once, since ten times a short run would flatter us."""

    def run(data: str) -> float:
        return seconds([peer.python, "-c", peer.program, model, f"{data}.jsonl", folder / f"{data}.arrow"], folder)

    if not from_tenth:
        return run(name), ""
    tenth, start_up = run(f"{name}-tenth"), run(f"{name}-few")
    note = f" (estimated from {tenth:.1f} s on a tenth of the rows, of which {start_up:.1f} s is start-up)"
    return start_up + 10 * max(tenth - start_up, 0), note


def peak_megabytes(command: list[object], folder: Path) -> float:
    """Of all its processes, with shared pages counted once. Looking slows a run, so no run is timed as well."""
    process, peak = start(command, folder), 0
    while process.poll() is None:
        try:
            peak = max(peak, sum(member.memory_full_info().pss for member in (process, *process.children())))
        except psutil.Error:
            continue
        time.sleep(0.1)
    finish(process, folder)
    return peak / 1e6


def ours(model: Path, folder: Path, files: list[str], handlers: list[dict[str, object]]) -> list[object]:
    config = {
        "run_mode": "preprocess",
        "pretrained_model_dir": str(model),
        "preprocess": {"format": "megatron" if handlers == HANDLERS["text"] else "parquet"},
        "train_dataset": {"data_loader": {"data_files": files, "handler": handlers}},
    }
    (folder / "job.yaml").write_text(json.dumps(config))
    shutil.rmtree(folder / "output", ignore_errors=True)
    return [sys.executable, ROOT / "run_infer.py", "--config", "job.yaml"]


def check_alpaca(tokenizer: object, folder: Path) -> None:
    packed = set()
    for batch in pq.ParquetFile(folder / "output/train.parquet").iter_batches(
        64, columns=["input_ids", "actual_seq_len"]
    ):
        for ids, ends in zip(*batch.columns, strict=True):
            packed.update(hash(sample.tobytes()) for sample in np.split(ids.values.to_numpy(), ends.values.to_numpy()))
    lines = (folder / "alpaca.jsonl").read_bytes().splitlines()
    for row in map(json.loads, lines[:: max(len(lines) // ROWS_COMPARED, 1)]):
        question = [{"role": "user", "content": "\n".join(filter(None, [row["instruction"], row["input"]]))}]
        prompt = tokenizer.apply_chat_template(
            question, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        halves = tokenizer([prompt, row["output"] + tokenizer.eos_token], add_special_tokens=False)["input_ids"]
        if hash(np.array(halves[0] + halves[1], np.int32).tobytes()) not in packed:
            sys.exit(f"no packed sample has the reference ids of {row}")


def check_chats(tokenizer: object, folder: Path) -> None:
    """Each sample must supervise its row's answers and calls, in order, and nothing else."""
    batch = next(pq.ParquetFile(folder / "output/train.parquet").iter_batches(ROWS_COMPARED, columns=["labels"]))
    with (folder / "chats.jsonl").open(encoding="utf-8") as file:
        for labels, row in zip(batch["labels"].to_pylist(), map(json.loads, file), strict=False):
            forms = {"gpt": "{}<|im_end|>", "function_call": "<tool_call>\n{}\n</tool_call><|im_end|>"}
            answers = [
                forms[turn["from"]].format(turn["value"]) for turn in row["conversations"] if turn["from"] in forms
            ]
            expected = [token for ids in tokenizer(answers, add_special_tokens=False)["input_ids"] for token in ids]
            if [label for label in labels if label != -100] != expected:
                sys.exit(f"the labels are not the reference's for {row}")


def check_text(tokenizer: object, folder: Path) -> None:
    """Against what `datasets.map` wrote, which under --quick is the first tenth."""
    written, position = np.memmap(folder / "output/train.bin", np.int32, "r"), 0
    is_whole = (folder / "text.arrow").exists()
    for batch in pa.ipc.open_stream(pa.memory_map(str(folder / ("text.arrow" if is_whole else "text-tenth.arrow")))):
        ids, ends = batch["input_ids"].flatten().to_numpy(), np.cumsum(batch["input_ids"].value_lengths())
        expected = np.insert(ids, ends, tokenizer.convert_tokens_to_ids("<|endoftext|>"))
        if not np.array_equal(written[position : (position := position + len(expected))], expected):
            sys.exit(f"train.bin differs from the reference before token {position:,}")
    if is_whole and position != len(written):
        sys.exit("train.bin has more tokens than the reference")


def measure_speed(name: str, peers: dict[str, Peer], args: argparse.Namespace, folder: Path) -> None:
    amount, unit = (args.megabytes, "MB/s") if name == "text" else (args.rows, "rows/s")

    def show(who: str, taken: float, note: str = "") -> None:
        print(f"{name:7}{who:14}{taken:7.1f} s{amount / taken:11,.1f} {unit}{note}", flush=True)

    if name == "chats" and not args.quick:
        exact = seconds(ours(args.model, folder, ["chats.jsonl"], [CHAT]), folder)
        show("mindlaunch", exact, " with multi_turn: exact")
    show("mindlaunch", own := seconds(ours(args.model, folder, [f"{name}.jsonl"], HANDLERS[name]), folder))
    for who, peer in peers.items():
        if not peer.python:
            print(f"{name:7}{who:14}skipped", flush=True)
            continue
        from_tenth = args.quick or (who == "MindFormers" and args.mindformers == "tenth")
        try:
            taken, note = peer_seconds(peer, args.model, folder, name, from_tenth)
        except SystemExit as failure:  # the other measurements are still worth having
            print(f"{name:7}{who:14}failed:\n{failure}", flush=True)
            continue
        show(who, taken, f": ours is {taken / own:.1f}x, target {peer.target}x{note}")


def measure_long_conversation(model: Path, folder: Path) -> None:
    command = ours(model, folder, ["alpaca-few.jsonl"], [CHAT])
    print(
        f"long   a job of {FEW_ROWS} short rows, for comparison: {peak_megabytes(command, folder):.0f} MB", flush=True
    )
    for mode in ("exact", "single"):
        handlers = [CHAT | {"multi_turn": mode}]
        taken = seconds(ours(model, folder, ["long.jsonl"], handlers), folder)
        peak = peak_megabytes(ours(model, folder, ["long.jsonl"], handlers), folder)
        print(f"long   {LONG_TURNS} turns, {mode}: {taken:.1f} s and {peak:.0f} MB, target 2 s and 200 MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=lambda name: Path(name).resolve(), help="a Qwen3 folder")
    parser.add_argument("--megabytes", type=float, default=200)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--text-from", type=Path, nargs="+", default=[], help="more folders of source files")
    parser.add_argument(
        "--mindformers",
        choices=["all", "tenth", "skip"],
        default="all",
        help="how many of the rows MindFormers gets: all of them take it over a minute and a half",
    )
    quick = "estimate every peer from a tenth of the data, and leave out multi_turn: exact and the chats' memory"
    parser.add_argument("--quick", action="store_true", help=quick)
    parser.add_argument("--tenfold", action="store_true", help="also measure memory on each corpus given ten times")
    parser.add_argument("--peers", type=lambda name: Path(name).absolute(), help="a Python with the other two peers")
    parser.add_argument("--only", nargs="+", choices=[*HANDLERS, "long"], default=[*HANDLERS, "long"])
    args = parser.parse_args()
    from transformers import AutoTokenizer

    compileall.compile_dir(ROOT / "launcher", quiet=1)  # as pip does, even under PYTHONDONTWRITEBYTECODE
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_corpus(folder, args.megabytes, args.rows, args.text_from)
        mindformers = Peer(MINDFORMERS, 10, None if args.mindformers == "skip" else sys.executable)
        jobs = {
            "alpaca": (check_alpaca, {"datasets.map": Peer(MAP, 3), "MindFormers": mindformers}),
            "chats": (check_chats, {"LLaMA-Factory": Peer(LLAMA_FACTORY, 5, args.peers)}),
            "text": (check_text, {"datasets.map": Peer(MAP, 10), "datatrove": Peer(DATATROVE, 20, args.peers)}),
        }
        for name in args.only:
            if name == "long":
                measure_long_conversation(args.model, folder)
                continue
            check, peers = jobs[name]
            measure_speed(name, peers, args, folder)
            check(tokenizer, folder)
            fill = json.loads((folder / "output/summary.json").read_text())["fill"]
            print(f"{name:7}ids equal the reference's; fill {fill:.2%}", flush=True)
            if args.quick and name == "chats":
                continue
            sizes = {"a tenth": [f"{name}-tenth.jsonl"], "all": [f"{name}.jsonl"]}
            sizes |= {"tenfold": sizes["all"] * 10} if args.tenfold else {}
            peaks = (
                f"{size} {peak_megabytes(ours(args.model, folder, files, HANDLERS[name]), folder):.0f} MB"
                for size, files in sizes.items()
            )
            print(f"{name:7}peak memory: {', '.join(peaks)}", flush=True)


if __name__ == "__main__":
    main()
