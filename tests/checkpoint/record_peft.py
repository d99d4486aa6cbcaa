"""Record how PEFT saves trainable tokens and whole matrices, and what it computes once it has loaded them.

Run `python -m tests.checkpoint.record_peft` in an environment with torch, transformers and peft.
"""

import json
import tempfile
from pathlib import Path

from safetensors.numpy import load_file, save_file

from tests.models import random_tensor, write_model

FILE = Path(__file__).with_name("peft.json")
PROMPT = [9, 5, 40, 3, 7, 5, 200, 3, 11]
BOTH = ["embed_tokens", "lm_head"]
OPTIONS = {
    "tokens": {"trainable_token_indices": [5, 3]},
    "tokens on both": {"trainable_token_indices": dict.fromkeys(BOTH, [3, 5])},  # noqa: RUF024
    "other tokens on each": {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [3, 7]}},
    "tokens on the output": {"trainable_token_indices": {"lm_head": [3]}},
    "embedding": {"modules_to_save": ["embed_tokens"]},
    "output": {"modules_to_save": ["lm_head"]},
    "both": {"modules_to_save": BOTH},
    "both kept tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "grown": {"modules_to_save": BOTH, "rows": 330},
    "grown tokens": {"trainable_token_indices": [3, 325], "rows": 330},
    "shrunk": {"modules_to_save": BOTH, "rows": 300},
}
CASES = {
    f"{name}, {'tied' if tied else 'untied'}": (tied, options)
    for name, options in OPTIONS.items()
    for tied in (True, False)
}


def write_case(name, folder, recorded):
    """A model, and in its folder `adapter` the files that PEFT saved, with seeded values."""
    write_model(folder, tie_word_embeddings=CASES[name][0])
    (folder / "adapter").mkdir(exist_ok=True)
    (folder / "adapter/adapter_config.json").write_text(json.dumps(recorded["settings"]))
    tensors = {key: random_tensor(seed, shape, "float32") for key, (seed, shape) in recorded["tensors"].items()}
    save_file(tensors, folder / "adapter/adapter_model.safetensors")
    return folder


def record(name, folder):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    tied, options = CASES[name]
    options = dict(options)
    rows = options.pop("rows", None)

    def base():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        model.resize_token_embeddings(rows)
        return model

    write_model(folder, tie_word_embeddings=tied)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["v_proj"], **json.loads(json.dumps(options)))
    model = peft.get_peft_model(base(), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_()
    model.save_pretrained(folder / "adapter")
    saved = load_file(folder / "adapter/adapter_model.safetensors")
    # Tensors that PEFT saved as copies of each other get one seed.
    seeds = {values.tobytes(): key for key, values in saved.items()}
    recorded = {
        "settings": json.loads((folder / "adapter/adapter_config.json").read_text())
        | {"base_model_name_or_path": None},
        "tensors": {key: (seeds[values.tobytes()], values.shape) for key, values in saved.items()},
    }
    write_case(name, folder, recorded)
    logits = peft.PeftModel.from_pretrained(base(), folder / "adapter")(torch.tensor([PROMPT])).logits[0]
    return recorded | {"logprobs": logits[:, :300].log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]].tolist()}


def main():
    import peft

    with tempfile.TemporaryDirectory() as scratch:
        cases = {"made with": f"peft {peft.__version__}"} | {name: record(name, Path(scratch, name)) for name in CASES}
    FILE.write_text("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in cases.items()) + "\n}\n")


if __name__ == "__main__":
    main()
