"""Record what transformers with PEFT computes in float32, for the tests of training and of adapters.

Run `python -m tests.references.record_training` in an environment with torch, transformers 5 and peft.
"""

import json
import re
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.models import TINY, random_tensor, tensor_shapes, write_model, write_tokenizer
from tests.references.record_decoder import MODELS

FILE = Path(__file__).with_name("training.json")
GRADIENTS = Path(__file__).with_name("training_gradients.safetensors")
TOKEN_GRADIENTS = Path(__file__).with_name("token_gradients.safetensors")
SHARED_A = Path(__file__).with_name("shared_a.json")

ALL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
CASES = {
    "qwen3": (MODELS["qwen3"], ALL),
    "qwen2 with a window": (MODELS["qwen2 upper window"], ["q_proj", "v_proj", "up_proj"]),
    "llama with biases and odd sizes": (MODELS["llama with biases and odd sizes"], ALL),
    "a large tied vocabulary": ({"vocab_size": 4500, "tie_word_embeddings": True, "head_dim": 40}, ["down_proj"]),
}
TOKEN_CASES = ["llama with biases and odd sizes", "a large tied vocabulary"]
RANK, ALPHA = 3, 5
STEPS, BATCH_SIZE, RATE, WARMUP, DECAY, MOST_NORM = 20, 4, 1e-2, 3, 0.1, 1.5
UNEVEN = {
    "r": 4,
    "lora_alpha": 6,
    "use_rslora": True,
    "target_modules": ["q_proj", "o_proj", "gate_proj"],
    "rank_pattern": {"o_proj": 2},
    "alpha_pattern": {r"layers\.1\.mlp\.gate_proj": 20},
}
PROMPT = list(range(3, 40, 3))


def make_samples(vocab_size):
    """Ids and labels, shifted. Every third sample has unlabelled tokens between two answers."""
    random, samples = np.random.default_rng(0), []
    for number, length in enumerate([70, 2, 33, 45, 9, 32, 17, 24]):
        ids = random.integers(0, vocab_size, length)
        labels = np.append(ids[1:], -100)
        labels[: length // 4] = -100
        if number % 3 == 0:
            labels[length // 2 : length * 2 // 3] = -100
        samples.append((ids, labels))
    return samples


def write_case(name, folder):
    """A model, with a starting adapter in its folder `adapter`. Returns the samples."""
    changes, targets = CASES[name]
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": targets}
    write_adapter(write_model(folder, **changes), settings, lambda _: RANK)
    return make_samples((TINY | changes)["vocab_size"])


def write_adapter(model, settings, rank_of):
    tensors = {}
    for name, shape in tensor_shapes(json.loads((model / "config.json").read_text())).items():
        name = name.removesuffix(".weight")
        if name.endswith(tuple(settings["target_modules"])):
            for letter, size in (("A", (rank_of(name), shape[1])), ("B", (shape[0], rank_of(name)))):
                key = f"base_model.model.{name}.lora_{letter}.weight"
                tensors[key] = random_tensor(key, size, "float32") / 4
    (model / "adapter").mkdir()
    (model / "adapter/adapter_config.json").write_text(json.dumps(settings))
    save_file(tensors, model / "adapter/adapter_model.safetensors")
    return model / "adapter"


def write_uneven_adapter(model, settings):
    return write_adapter(model, settings, lambda name: 2 if name.endswith("o_proj") else 4)


def trained_ids(case):
    """Some that are inputs and labels, and perhaps one that is neither."""
    ids, _ = make_samples((TINY | CASES[case][0])["vocab_size"])[0]
    return sorted({0, *ids[[0, 20, 21, 30, 60]].tolist()})


def write_shared_a_job(folder):
    """A job that continues an adapter whose fused projections have one A."""
    from launcher import load_config

    rows = [{"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in write_case("qwen3", folder / "m")]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    write_tokenizer(folder / "m")
    tensors = load_file(file := folder / "m/adapter/adapter_model.safetensors")
    save_file({key: tensors[first_in_fused_matrix(key)].copy() for key in tensors}, file)
    settings = {
        "run_mode": "finetune",
        "pretrained_model_dir": str(folder / "m"),
        "adapter_dir": str(folder / "m/adapter"),
        "output_dir": str(folder),
        "model.model_config.compute_dtype": "float32",
        "cpu.threads": 1,
        "train_dataset.data_loader.data_files": str(folder / "rows.jsonl"),
        "lora.share_a": True,
        "runner_config": {"epochs": STEPS * BATCH_SIZE // len(rows), "batch_size": BATCH_SIZE},
        "lr_schedule": {"learning_rate": RATE, "warmup_steps": WARMUP},
        "optimizer.weight_decay": DECAY,
        "runner_wrapper.max_grad_norm": MOST_NORM,
    }
    return load_config(None, settings)


def first_in_fused_matrix(name):
    return re.sub(r"up(?=_proj.lora_A)", "gate", re.sub(r"[kv](?=_proj.lora_A)", "q", name))


def record_shared_a(folder):
    write_shared_a_job(folder)
    model = load(folder / "m")
    for name, module in model.named_modules():
        if name.endswith("lora_A.default"):
            module.weight = model.get_submodule(first_in_fused_matrix(name)).weight
    SHARED_A.write_text(json.dumps(list(train(model, make_samples(TINY["vocab_size"])))) + "\n")


def record_token_gradients(folder):
    """The rows of the whole matrices' gradients."""
    gradients = {}
    for case in TOKEN_CASES:
        samples, model = write_case(case, folder / case), load(folder / case)
        parameters = dict(model.get_base_model().requires_grad_().named_parameters())
        loss_of(model, samples).backward()
        for name in parameters.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
            gradients[f"{case}/{name}"] = parameters[name].grad.numpy()[trained_ids(case)]
    save_file(gradients, TOKEN_GRADIENTS)


def load(folder):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True)


def loss_of(model, samples):
    """Padded on the right. transformers wants the labels unshifted."""
    import torch

    def padded(rows, filler):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, filler)

    return model(
        input_ids=padded([ids for ids, _ in samples], 0),
        attention_mask=padded([np.ones_like(ids) for ids, _ in samples], 0),
        labels=padded([np.append(-100, labels[:-1]) for _, labels in samples], -100),
    ).loss


def train(model, samples):
    import torch
    from transformers import get_cosine_schedule_with_warmup

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, weight_decay=DECAY)
    schedule = get_cosine_schedule_with_warmup(optimizer, WARMUP, STEPS)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = loss_of(model, samples[step * BATCH_SIZE % len(samples) :][:BATCH_SIZE])
        loss.backward()
        yield {"loss": loss.item(), "grad_norm": torch.nn.utils.clip_grad_norm_(trained, MOST_NORM).item()}
        optimizer.step()
        schedule.step()


def main():
    import peft
    import torch
    import transformers

    record = {"made with": f"transformers {transformers.__version__}, peft {peft.__version__}", "loss": {}}
    gradients = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in CASES:
            samples, model = write_case(name, Path(scratch, name)), load(Path(scratch, name))
            loss = loss_of(model, samples)
            loss.backward()
            record["loss"][name] = loss.item()
            for key, parameter in model.named_parameters():
                if parameter.requires_grad:
                    short = key.removeprefix("base_model.model.").removesuffix(".default.weight")
                    gradients[f"{name}/{short}"] = parameter.grad.numpy().copy()
        record_shared_a(Path(scratch, "shared"))
        record_token_gradients(Path(scratch, "tokens"))
        record["steps"] = list(train(load(Path(scratch, "qwen3")), make_samples(TINY["vocab_size"])))

        folder = write_model(Path(scratch, "uneven"))
        peft.LoraConfig(task_type="CAUSAL_LM", **UNEVEN).save_pretrained(folder)
        settings = json.loads((folder / "adapter_config.json").read_text())
        (folder / "adapter_config.json").unlink()
        write_uneven_adapter(folder, settings)
        model, prompt = load(folder).eval(), torch.tensor([PROMPT])
        record["uneven"] = {
            "settings": settings | {"target_modules": UNEVEN["target_modules"]},
            "logits": model(prompt).logits[0, -1, :20].tolist(),
            "greedy": model.generate(prompt, max_new_tokens=12, do_sample=False)[0, len(PROMPT) :].tolist(),
        }
    FILE.write_text(json.dumps(record, indent=1) + "\n")
    GRADIENTS.unlink(missing_ok=True)
    save_file(gradients, GRADIENTS)


if __name__ == "__main__":
    main()
