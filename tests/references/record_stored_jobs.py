"""Record what a release leaves on disk, for tests/jobs/test_stored.py. Run it with that release's code:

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

from launcher import load_config
from launcher.llm import Completion
from launcher.modes import predict, preprocess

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


class StoppedAfterTwo:
    def complete(self, queries):
        for query in islice(queries, 2):
            yield query, [Completion("stored", finish_reason="stop")]
        raise KeyboardInterrupt


def stop_writing(path, batches, layout):
    next(batches)
    raise KeyboardInterrupt


if __name__ == "__main__":
    Path(sys.argv[1], "model").mkdir(parents=True)
    os.chdir(sys.argv[1])
    for name, content in FILES.items():
        Path(name).write_text(json.dumps(content) + "\n")
    with patch.object(predict, "_load", return_value=StoppedAfterTwo()), suppress(KeyboardInterrupt):
        predict.run(load_config("predict.yaml"))
    preprocess.run(load_config("preprocess.yaml"))
    with patch.object(preprocess, "write_parquet", stop_writing), suppress(KeyboardInterrupt):
        preprocess.run(load_config("preprocess.yaml", {"output_dir": "unfinished"}))
