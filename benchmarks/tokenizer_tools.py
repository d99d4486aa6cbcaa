"""What loading a tokenizer costs beside transformers, and how long the tokenizer commands take, start-up included.

python -m benchmarks.tokenizer_tools FOLDER_OR_HUB_ID... [--corpus FILE] [--rounds 5]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import median_seconds
from launcher import build_tokenizer
from launcher.checkpoint.folder import find_folder
from tests.commands import COMMAND, environment

OURS = "import sys, launcher; launcher.build_tokenizer(sys.argv[1]).encode('Hi')"
STOCK = (
    "import sys, transformers;"
    "transformers.AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=False).encode('Hi')"
)


def command_seconds(argv, rounds):
    try:
        seconds = median_seconds(
            lambda: subprocess.run(argv, env=environment(), capture_output=True, check=True), rounds
        )
    except subprocess.CalledProcessError:
        return "fails"
    return f"{seconds:.2f} s"


def measure(folder, corpus, rounds):
    build_tokenizer(folder)
    cells = {
        "New process to first ids": command_seconds([sys.executable, "-c", OURS, folder], rounds),
        "The same, AutoTokenizer": command_seconds([sys.executable, "-c", STOCK, folder], rounds),
        "Loading again": f"{median_seconds(lambda: build_tokenizer(folder), rounds) * 1000:.0f} ms",
        "tokenizer check": command_seconds([*COMMAND, "tokenizer", "check", folder], rounds),
    }
    if corpus:
        with tempfile.TemporaryDirectory() as scratch:
            files = ["--input", corpus, "--output", Path(scratch) / "ids.txt", "--overwrite"]
            name = f"tokenizer encode, {corpus.stat().st_size / 1e6:.0f} MB"
            cells[name] = command_seconds([*COMMAND, "tokenizer", "encode", folder, *files], rounds)
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--corpus", type=Path, help="text that does not repeat, since the encoder caches words")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for number, model in enumerate(args.models):
        cells = measure(find_folder(model), args.corpus, args.rounds)
        if number == 0:
            print("| Tokenizer |", " | ".join(cells), "|\n" + "|---" * (len(cells) + 1) + "|")
        print(f"| {Path(model).name} |", " | ".join(cells.values()), "|", flush=True)


if __name__ == "__main__":
    main()
