"""Record what a release leaves on disk, for tests/store/test_stored.py. Run it with that release's code,
whose modules it imports:

    PYTHONPATH=RELEASE python tests/references/record_stored_jobs.py tests/references/stored-VERSION

No model answers the prompts, so its weights are only a few bytes for the job's identity to hash.
"""

import json
import os
import sys
from contextlib import suppress
from itertools import islice
from pathlib import Path
from unittest.mock import patch

from launcher.jobs import finetune, predict, preprocess

from launcher import load_config
from launcher.backends.cpu.training import trainer
from launcher.cluster import local, plan
from launcher.cluster.submission import Failure
from launcher.llm import Completion
from tests.models import write_model

VOCABULARY = {"</s>": 0, "one": 1, "two": 2, "three": 3, "?": 4}
FILES = {
    "model/config.json": {"model_type": "qwen3"},
    "model/model.safetensors": "no weights",
    "model/tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"},
    "model/tokenizer.json": {
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": VOCABULARY, "unk_token": "?"},
    },
    "rows.json": ["one two", "three", "two two one"],
    "predict.yaml": {
        "pretrained_model_dir": "model",
        "predict_data": "rows.json",
        "output_dir": "answers",
        "seed": 7,
        "system_prompt": "Be brief.",
        "generation_config": {"max_new_tokens": 8, "do_sample": True, "temperature": 0.5, "stop_strings": ["."]},
    },
    "preprocess.yaml": {
        "run_mode": "preprocess",
        "pretrained_model_dir": "model",
        "output_dir": "finished",
        "train_dataset": {
            "data_loader": {
                "data_files": "rows.json",
                "handler": [{"type": "TextDataHandler", "seq_length": 6}, {"type": "PackingHandler"}],
            }
        },
    },
}
SIZES = {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
FILES["finetune.yaml"] = {
    "run_mode": "finetune",
    "pretrained_model_dir": "small",
    "output_dir": "trained",
    "model": {"model_config": {"compute_dtype": "float32"}},
    "train_dataset": {"data_loader": {"data_files": "rows.json", "handler": [{"type": "TextDataHandler"}]}},
    "lora": {"rank": 2, "target_modules": ["o_proj"]},
    "runner_config": {"epochs": 2, "batch_size": 1},
    "lr_schedule": {"learning_rate": 0.01},
}


def stop_at_step_three(state, *rest, adamw=trainer.adamw):
    if state.step == 2:
        raise KeyboardInterrupt
    return adamw(state, *rest)


class StoppedAfterTwo:
    def complete(self, queries):
        for query in islice(queries, 2):
            yield query, [Completion("stored", finish_reason="stop")]
        raise KeyboardInterrupt


def stop_writing(path, batches, layout):
    next(batches)
    raise KeyboardInterrupt


def start_and_fail(job, cluster):
    job.id = "1234"
    job.log("worker-0").write_text("out of luck\n")
    job.mark_failed(Failure("worker-0", "exited with status 1"))


def record_submission():
    """Its absolute paths are made relative, so that it can be copied anywhere."""
    config = plan.freeze(load_config("preprocess.yaml", {"output_dir": "submitted", "cluster.python": "python"}))
    with patch.object(local, "start", start_and_fail):
        job = plan.submit(plan.plan(config), config)
    for file in (job.config_file, job.folder / "submission.json"):
        file.write_text(file.read_text().replace(str(Path.cwd()), "."))


if __name__ == "__main__":
    Path(sys.argv[1], "model").mkdir(parents=True)
    os.chdir(sys.argv[1])
    for name, content in FILES.items():
        Path(name).write_text(json.dumps(content) + "\n")
    for keys in ({}, {"output_dir": "int8", "cpu.quantization": "int8"}):
        with patch.object(predict, "_load", return_value=StoppedAfterTwo()), suppress(KeyboardInterrupt):
            predict.run(load_config("predict.yaml", keys))
    record_submission()
    preprocess.run(load_config("preprocess.yaml"))
    with patch.object(preprocess, "write_parquet", stop_writing), suppress(KeyboardInterrupt):
        preprocess.run(load_config("preprocess.yaml", {"output_dir": "unfinished"}))
    write_model(Path("small"), num_attention_heads=2, num_key_value_heads=1, eos_token_id=0, **SIZES)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        Path("small", name).write_bytes(Path("model", name).read_bytes())
    finetune.run(load_config("finetune.yaml"))
    with patch.object(trainer, "adamw", stop_at_step_three), suppress(KeyboardInterrupt):
        finetune.run(load_config("finetune.yaml", {"output_dir": "half-trained"}))
