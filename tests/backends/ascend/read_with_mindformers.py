"""Print what the real MindFormers reads from the jobs in a folder. It has one context a process, hence a script."""

import json
import sys
from pathlib import Path

from mindformers import MindFormerConfig, build_context
from mindformers.dataset import CausalLanguageModelDataset
from mindformers.dataset.blended_datasets.indexed_dataset import IndexedDataset

folder = Path(sys.argv[1])
settings = json.loads((folder / "settings.json").read_text())
build_context({"context": {"device_target": "CPU", "mode": 1}, "parallel": {}, **settings["top"]})

documents = IndexedDataset(str(folder / "megatron/train"))
read = {"megatron": [documents[number].tolist() for number in range(len(documents))]}
for name, section in settings["train_datasets"].items():
    try:
        dataset = CausalLanguageModelDataset(MindFormerConfig(**section))
        batches = dataset.create_dict_iterator(num_epochs=1, output_numpy=True)
        read[name] = [{column: values[0].tolist() for column, values in batch.items()} for batch in batches]
    except ValueError as error:
        read[name] = str(error)
(folder / "read.json").write_text(json.dumps(read))
