"""Time mindlaunch and its peers in turn, and print medians and ratios.

The first run installs the peers and converts the models, which takes about 15 minutes and 20 GB.
"""

import argparse
import json
import os
import random
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.inference import prepare, report
from benchmarks.inference.limits import machine_limits
from benchmarks.inference.workloads import WORKLOADS, noise
from launcher.checkpoint.folder import find_folder
from tests.models import ROOT, SMOLLM2

FAR_BEHIND = 2.2
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}


class Engine:
    """One engine with one choice of settings, loaded and warmed up in a process of its own."""

    def __init__(self, python, name, model, settings, options, variables=()):
        self.settings = settings
        command = [python, "-m", "benchmarks.inference.engines", name, model, options.threads, json.dumps(settings)]
        self._log = options.work / f"{name}.log"
        with self._log.open("a") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
            self._process = subprocess.Popen(
                list(map(str, command)), cwd=ROOT, env=os.environ | dict(variables), **pipes
            )
        self.time([([noise(random.Random(0), 200)], [8])], sampled=False)

    def time(self, calls, sampled):
        print(json.dumps({"calls": calls, "sampled": sampled}), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline() or sys.exit(f"an engine failed: see {self._log}"))

    def close(self):
        self._process.communicate()


def start(label, model, name, int8, options):
    """A contender, once for each choice of settings that may be its best."""
    work = options.work
    if label.startswith("llama.cpp"):
        file, python = prepare.gguf(model, name, int8, work), prepare.python_with("torch", work)
        lookups = [{"guesses": 4}, {"guesses": 10}] if label.endswith("lookup") else [{}]
        choices = [lookup | {"flash_attention": flash} for lookup in lookups for flash in (True, False)]
        return [Engine(python, "llama_cpp", file, choice, options) for choice in choices]
    if label == "OpenVINO":
        folder, python = prepare.openvino_model(model, name, int8, work), prepare.python_with("openvino", work)
        choices = [{"batched_tokens": 256}, {"batched_tokens": 1024, "KV_CACHE_PRECISION": "bf16"}]
        return [Engine(python, "openvino", folder, choice, options) for choice in choices]
    if label == "transformers":
        return [] if int8 else [Engine(prepare.python_with("torch", work), "transformers", model, {}, options)]
    # Random weights repeat themselves, which would flatter speculation.
    settings = {"cpu.speculation": name == "SmolLM2" and label != "speculation off"}
    settings["cpu.quantization"] = "int8" if int8 else "none"
    return [Engine(sys.executable, "mindlaunch", model, settings, options, AVX2 if label == "held to AVX2" else ())]


def measure(workload, int8, options):
    """The first round tries every choice of settings, and the others each contender's best, unless it is far behind."""
    is_real = workload.model == "SmolLM2"
    model = (
        find_folder(SMOLLM2, weights=True)
        if is_real
        else prepare.random_model(workload.model, options.tokenizer, options.work)
    )
    labels = [label for label in ("mindlaunch", *workload.peers) if label not in options.without]
    best, runs = {}, defaultdict(list)
    for number in range(options.rounds):
        calls = workload.calls(random.Random(number + 1))
        for label in labels:
            engines = [best[label]] if label in best else start(label, model, workload.model, int8, options)
            timed = [(engine.time(calls, workload.sampled), engine) for engine in engines]
            timed.sort(key=lambda pair: -report.speed(workload.measure, calls, pair[0]))
            for times, engine in timed:
                print(f"  {label} {engine.settings}: {times['seconds']:.2f} s", file=sys.stderr)
            for _, engine in timed[1:]:
                engine.close()
            if timed:
                times, best[label] = timed[0]
                runs[label].append(times | {"speed": report.speed(workload.measure, calls, times)})
        labels = [
            label
            for label in labels
            if label in best and runs[label][0]["speed"] * FAR_BEHIND > runs["mindlaunch"][0]["speed"]
        ]
    for engine in best.values():
        engine.close()
    return report.Result(workload, int8, calls, prepare.parameters(model), runs)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.inference", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--precisions", nargs="+", choices=["16-bit", "int8"], default=["16-bit", "int8"])
    parser.add_argument("--without", nargs="+", default=[], metavar="PEER", help="such as transformers")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokenizer", default="Qwen/Qwen3-0.6B", help="a folder or hub id with Qwen3's tokenizer")
    parser.add_argument("--work", type=Path, default=prepare.WORK)
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the ratios in")
    options = parser.parse_args()
    options.work = options.work.resolve()
    options.work.mkdir(parents=True, exist_ok=True)

    results = []
    for name in options.workloads:
        for precision in options.precisions:
            print(name, precision, file=sys.stderr)
            results.append(measure(WORKLOADS[name], precision == "int8", options))
            print(" ", report.row(results[-1]), file=sys.stderr)
    print(report.tables(results, machine_limits(options.threads)))
    if options.chart:
        options.chart.write_text(report.chart(results))


main()
