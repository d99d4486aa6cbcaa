"""Write logprobs.safetensors: what transformers computes, in float32, for a tiny model of each family.

Run it with torch and transformers 4 installed: python -m tests.backends.ascend.record_logprobs
"""

import json
import tempfile
from pathlib import Path

import torch
from safetensors.numpy import save_file
from transformers import AutoModelForCausalLM

from tests.backends.ascend.checkpoints import RECORDED, RECORDED_IDS, TEXT, VARIANTS, write_variant


def for_transformers_4(folder):
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    if "num_local_experts" in config:
        config["num_experts"] = config.pop("num_local_experts")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def logprobs(name):
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model, loading = AutoModelForCausalLM.from_pretrained(
            for_transformers_4(write_variant(Path(folder), name)), dtype=torch.float32, output_loading_info=True
        )
        assert not any(loading.values()), loading
        return model(torch.tensor([TEXT])).logits[0].log_softmax(-1)[:, :RECORDED_IDS].contiguous().numpy()


if __name__ == "__main__":
    save_file({name: logprobs(name) for name in VARIANTS}, RECORDED)
