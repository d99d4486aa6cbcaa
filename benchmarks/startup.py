"""How long help and config errors take to come back, and how loading grows with the size of a config.

python -m benchmarks.startup [--rounds 7]
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.timing import median_seconds
from launcher.cli.main import COMMANDS
from tests.commands import mindlaunch
from tests.models import ROOT


def command_seconds(argv, status, rounds):
    def run():
        result = mindlaunch(*argv)
        assert result.returncode == status, result.stderr

    return median_seconds(run, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        cases = {"--help": (["--help"], 0)} | {f"{name} --help": ([name, "--help"], 0) for name in COMMANDS}
        mistake = ["run", "--sede", "1", "--config"]
        shipped = ROOT / "configs/qwen3/finetune_qwen3_ascend.yaml"
        cases["a misspelt key"] = ([*mistake, shipped], 2)
        cases["the same, with a ${reference}"] = ([*mistake, shipped, "--output_dir", "${run_mode}"], 2)
        for count in (1_900, 19_000):
            path = Path(folder) / f"{count}.yaml"
            path.write_text("predict_data:\n" + "".join(f"  - What is {n} times {n}?\n" for n in range(count)))
            cases[f"the same, with {count:,} prompts inline"] = ([*mistake, path], 2)
        print("| Command | Median seconds |\n|---|---|")
        for name, (argv, status) in cases.items():
            print(f"| {name} | {command_seconds(argv, status, rounds):.2f} |", flush=True)


if __name__ == "__main__":
    main()
