"""Whatever fails, is killed or overwrites, the last finished result and the user's own files survive."""

import itertools
import json
import multiprocessing
import os
import random
import shutil
import sys
from contextlib import AbstractContextManager
from pathlib import Path

import pytest

from launcher.backends.interface import Trained
from launcher.cli.main import main
from launcher.errors import InputError
from launcher.llm import Completion
from launcher.modes import predict

OUT, KILLED, BAD = Path("out"), 9, 3
TEXT_ROWS = {"data_loader": {"data_files": "rows.jsonl", "handler": [{"type": "TextDataHandler", "seq_length": 16}]}}
TRAINING = {"run_mode": "finetune", "train_dataset": TEXT_ROWS, "lora": {}}
ADAPTER = ["adapter/adapter_config.json", "adapter/adapter_model.safetensors"]
# Each mode's keys, the files of its result, and a report that users may edit.
MODES = {
    "predict": ({"predict_data": "rows.jsonl"}, ["results.jsonl"], None),
    "predict to a table": ({"predict_data": "rows.jsonl", "save_file": "out/a.csv", "limit": 2}, ["a.csv"], None),
    "preprocess": (
        {"run_mode": "preprocess", "train_dataset": TEXT_ROWS, "preprocess": {"processes": 1, "format": "megatron"}},
        ["train.bin", "train.idx"],
        "summary.json",
    ),
    "eval": ({"run_mode": "eval", "eval_dataset": TEXT_ROWS}, ["eval.json"], None),
    "finetune": (TRAINING, ADAPTER, "metrics.jsonl"),
    "finetune on cards": (TRAINING | {"context": {"device_target": "Ascend"}}, [*ADAPTER, "checkpoint/last"], None),
}


class Echo(AbstractContextManager):
    """Stands in for the model, whose threads would not exist in a forked process."""

    def __init__(self, config):
        if config.seed == BAD:
            raise InputError("a setting that only the model can check is wrong")

    def __exit__(self, *error):
        pass

    def complete(self, queries):
        return ((query, [Completion(query.prompt, finish_reason="stop")]) for query in queries)


def evaluate(output):
    if (seed := output.config.seed) == BAD:
        raise InputError("a row is malformed")
    totals = {"rows.jsonl": {"samples": 1, "tokens": 9, "correct": seed, "loss": 1}}
    (output.work / "totals-0-of-1.json").write_text(json.dumps(totals))


def train(config, run):
    """Writes where a device does, and resumes from whatever state it finds."""
    state = run.work / "state"
    if config.context.device_target == "Ascend":
        (state := run.live / "checkpoint/last").parent.mkdir(exist_ok=True)
    if not (state.exists() and state.read_text()):
        state.write_text(str(config.seed))
    for name in ("metrics.jsonl", "loss.svg"):
        (run.live / name).write_text(state.read_text())
    if config.seed == BAD:
        raise InputError("a row is malformed")
    (run.drafts / "adapter").mkdir()
    for name in ADAPTER:
        (run.drafts / name).write_text(state.read_text())
    return Trained(1, "trained")


class Mode:
    def __init__(self, name):
        _, self.names, self.report = MODES[name]
        self.expected = {}
        for job in range(BAD):
            assert self.run(job) == 0
            self.expected[job] = self.result()
            shutil.rmtree(OUT)
        assert len({tuple(result) for result in self.expected.values()}) == BAD

    def result(self):
        return [(OUT / name).read_bytes() if (OUT / name).exists() else None for name in self.names]

    def run(self, job, overwrite=False, kill_at=None):
        rows = "".join(json.dumps({"text": "Hello " * (job + row)}) + "\n" for row in (1, 2, 3))
        Path("rows.jsonl").write_text(rows + "{broken\n" * (job == BAD))
        command = ["run", "--config", "job.yaml", "--seed", str(job), "--overwrite", str(overwrite)]
        if kill_at is None:
            return main(command)
        changes = itertools.count()

        def watch(event, details):
            is_write = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
            if (is_write or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")) and next(changes) == kill_at:
                os._exit(KILLED)

        def work():
            sys.addaudithook(watch)
            os._exit(main(command))

        process = multiprocessing.get_context("fork").Process(target=work)
        process.start()
        process.join()
        return process.exitcode

    def result_after_a_kill(self, job):
        """A kill among the last renames leaves files of one result only, and the next run moves the rest."""
        if any(json.loads(path.read_text())["replacing"] is not None for path in OUT.glob(".*.job/job.json")):
            files = [(name, content) for name, content in enumerate(self.result()[:2]) if content is not None]
            assert any(all(result[name] == content for name, content in files) for result in self.expected.values())
            assert self.run(BAD) == 2
            assert self.result() == self.expected[job]
        return self.result()


@pytest.fixture(params=MODES)
def mode(request, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(predict, "_load", Echo)
    monkeypatch.setattr("launcher.modes.eval._evaluate_shard", evaluate)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr("launcher.backends.ascend.host.obstacle", lambda: None)
    for device in ("cpu", "ascend"):
        monkeypatch.setattr(f"launcher.backends.{device}.device.train", train)
    keys = {"pretrained_model_dir": str(tiny_model), "output_dir": str(OUT), "context": {"device_target": "CPU"}}
    Path("job.yaml").write_text(json.dumps(keys | MODES[request.param][0]))
    return Mode(request.param)


def contents():
    return {path.read_bytes() for path in OUT.rglob("*") if path.is_file() and ".job" not in str(path)}


def test_random_reruns_lose_nothing(mode):
    chance, last, users = random.Random(0), 0, set()
    assert mode.run(last) == 0
    for step in range(40):
        if chance.random() < 0.3:
            folders = [OUT, *(path for path in OUT.glob("[!.]*") if path.is_dir())]
            path = OUT / mode.report if mode.report and step % 2 else chance.choice(folders) / f"notes-{step}.md"
            users -= {path.read_bytes()} if path.exists() else set()
            path.write_bytes(text := b"the user's %d" % step)
            users.add(text)
        job, overwrite = chance.randint(0, BAD), chance.random() < 0.7
        status = mode.run(job, overwrite, chance.choice([None, chance.randrange(45)]))

        assert status in (0, 2, KILLED)
        assert status != 2 or job == BAD or (job != last and not overwrite)
        if status == 0 or (status == KILLED and mode.result_after_a_kill(job) != mode.expected[last]):
            last = job
        assert mode.result() == mode.expected[last], step
        assert users <= contents(), step


def test_a_kill_at_any_moment_of_an_overwrite_leaves_the_old_result_or_the_new(mode):
    assert mode.run(0) == 0
    (mine := (OUT / mode.names[0]).with_name("README.md")).write_text("mine")
    shutil.copytree(OUT, "before")
    for moment in itertools.count():
        shutil.rmtree(OUT)
        shutil.copytree("before", OUT)
        status = mode.run(1, overwrite=True, kill_at=moment)
        assert mode.result_after_a_kill(1) in (mode.expected[0], mode.expected[1]), moment
        assert (mode.run(1, overwrite=True), mode.result(), mine.read_text()) == (0, mode.expected[1], "mine"), moment
        assert "seed: 1" in next(OUT.glob("*.resolved.yaml")).read_text()
        if status != KILLED:
            break
    assert (status, moment > 15) == (0, True)
