"""Time mindlaunch and its peers in turn, and print their speeds and ratios.

The first run installs the peers and converts the models, which takes about half an hour and 70 GB.
"""

import argparse
import json
import random
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.inference import models, prepare, report
from benchmarks.inference.limits import machine_limits
from benchmarks.inference.report import OURS
from benchmarks.inference.workloads import PRECISIONS, WORKLOADS, long, noise
from tests.models import ROOT

FAR_BEHIND = 2.5
OPENVINO = [
    {"batched_tokens": 512},
    {"batched_tokens": 1024, "KV_CACHE_PRECISION": "bf16"},
]
VARIANTS = {
    "speculation off": {"cpu.speculation": False},
    "no draft": {"cpu.draft": None},
    "our int8": {"cpu.quantization": "int8"},
}
"""mindlaunch as its own peer."""


def run_in_process(python, engine, model, settings, job, options):
    """Load the engine in a new process, warm it up with one short prompt, and time the job."""
    command = [python, "-m", "benchmarks.inference.engines", engine, model, options.threads, json.dumps(settings)]
    warm_up = {"calls": [([noise(random.Random(0), 200)], [8])], "sampled": job["sampled"]}
    with (options.work / f"{engine}.log").open("a") as log:
        lines = f"{json.dumps(warm_up)}\n{json.dumps(job)}\n"
        pipes = {"input": lines, "stdout": subprocess.PIPE, "stderr": log, "text": True}
        process = subprocess.run(list(map(str, command)), cwd=ROOT, check=False, **pipes)
    if process.returncode:
        sys.exit(f"{engine} failed: see {log.name}")
    return json.loads(process.stdout.splitlines()[-1])


def choices(label, workload, precision, options):
    """How to start a contender, once for each choice of settings that may be its best."""
    name, work = workload.model, options.work
    model = prepare.model_folder(name, options.tokenizer, work)
    if label.startswith("llama.cpp"):
        start = (prepare.python_with("torch", work), "llama_cpp", prepare.gguf(model, name, precision, work))
        lookups = [{"guesses": 4}, {"guesses": 10}] if label.endswith("lookup") else [{}]
        sequences = len(workload.calls(random.Random(0))[-1][0])
        tried = [{"flash_attention": True}, {"flash_attention": False}]
        tried += [{"flash_attention": True, "kv_unified": True}] * (sequences > 1)
        tried += [{"flash_attention": True, "int8_cache": True}] * (workload.calls is long and precision != "16-bit")
        return [(*start, {"sequences": sequences} | lookup | settings) for lookup in lookups for settings in tried]
    if label == "OpenVINO":
        folder = prepare.openvino_model(model, name, precision, work)
        tried = [each | {"prefix_cache": workload.shares_prefix} for each in OPENVINO]  # it costs where none is shared
        return [(prepare.python_with("openvino", work), "openvino", folder, settings) for settings in tried]
    if label == "transformers":
        return [(prepare.python_with("torch", work), "transformers", model, {})] if precision == "16-bit" else []
    if label == "our int8" and precision != "int4":
        return []
    # Random weights repeat themselves, which would flatter speculation.
    settings = {"cpu.speculation": name in prepare.REAL, "cpu.quantization": precision.replace("16-bit", "none")}
    return [(sys.executable, "mindlaunch", model, settings | workload.settings | VARIANTS.get(label, {}))]


def measure(workload, precision, options, winners):
    """The first round tries every choice of settings, and the others each contender's best, unless it is far behind.

    `winners` has the settings that were best at another precision. With --quick, only those are tried.
    """
    labels = [label for label in (OURS, *workload.peers) if label not in options.without]
    starts = {label: found for label in labels if (found := choices(label, workload, precision, options))}
    if options.prepare:
        return []
    if options.quick:
        starts = {
            label: [one for one in tried if one[-1] in winners[label]] or tried for label, tried in starts.items()
        }
    runs = {title: defaultdict(list) for title in workload.rows}
    for number in range(options.rounds):
        calls = workload.calls(random.Random(f"{options.seed} {number}"))
        job = {"calls": calls, "sampled": workload.sampled}
        for label, tried in starts.items():
            timed = [(run_in_process(*start, job, options), start) for start in tried]
            for times, start in timed:
                print(f"  {label} {start[-1]}: {times['seconds']:.2f} s", file=sys.stderr)
            starts[label] = []
            for title, kind in workload.rows.items():
                times, best = max(timed, key=lambda pair, kind=kind: report.speed(kind, calls, pair[0]))
                runs[title][label].append(times | {"speed": report.speed(kind, calls, times)})
                winners[label].append(best[-1])
                is_close = runs[title][label][0]["speed"] * FAR_BEHIND > runs[title][OURS][0]["speed"]
                starts[label] += [best] if is_close and best not in starts[label] else []
        starts = {label: tried for label, tried in starts.items() if tried}
    parameters = models.parameters(prepare.model_folder(workload.model, options.tokenizer, options.work))
    return [report.Result(title, kind, precision, parameters, runs[title]) for title, kind in workload.rows.items()]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.inference", description=__doc__)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS), metavar="NAME")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--without", nargs="+", default=[], metavar="PEER", help="such as transformers")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: a new one")
    parser.add_argument("--tokenizer", default="Qwen/Qwen3-0.6B", help="a folder or hub id with Qwen3's tokenizer")
    parser.add_argument("--work", type=Path, default=prepare.WORK)
    parser.add_argument("--quick", action="store_true", help="try the peers' settings at the first precision only")
    parser.add_argument("--results", type=Path, help="a JSON file that gathers the rows of several commands")
    parser.add_argument("--prepare", action="store_true", help="install and convert, but time nothing")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the ratios in")
    options = parser.parse_args()
    options.work = options.work.resolve()
    options.work.mkdir(parents=True, exist_ok=True)

    print("seed", options.seed, file=sys.stderr)
    rows = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    for name in options.workloads:
        winners = defaultdict(list)
        for precision in (each for each in options.precisions if each in WORKLOADS[name].precisions):
            print(name, precision, file=sys.stderr)
            for result in measure(WORKLOADS[name], precision, options, winners):
                rows[f"{precision} {result.title}"] = vars(result)
                print(" ", report.row(result), file=sys.stderr)
            if options.results:
                options.results.write_text(json.dumps(rows))
    order = [f"{each} {title}" for each in PRECISIONS for workload in WORKLOADS.values() for title in workload.rows]
    results = [report.Result(**rows[key]) for key in order if key in rows]
    if results:
        print(report.tables(results, machine_limits(options.threads)))
    if options.chart:
        options.chart.write_text(report.chart(results))


main()
