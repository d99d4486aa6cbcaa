"""Have transformers save a tiny model with odd sizes for each dense family, and record what it computes in float32.

Run `python -m tests.families.record_models` in an environment with torch, transformers 5 and peft.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.references.record_decoder import TOKENS
from tests.references.record_training import make_samples

FOLDER = Path(__file__).with_name("models")
FILE = FOLDER / "results.json"
VOCAB_SIZE, SHORT_CONTEXT, PROMPT_LENGTH, NEW_TOKENS = 301, 48, 40, 20
TEXT = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 20,
    "intermediate_size": 27,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GLM = TEXT | {"head_dim": 12, "rope_parameters": {"rope_type": "default", "rope_theta": 3e4}}
GEMMA = TEXT | {"head_dim": 10, "sliding_window": 19, "query_pre_attn_scalar": 7, "num_hidden_layers": 3}
GEMMA |= {"sliding_window_pattern": 2, "rope_local_base_freq": 100.0}
LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
VISION = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
VISION |= {"image_size": 4, "patch_size": 2}
PHI = TEXT | {"hidden_size": 24, "num_attention_heads": 3, "num_key_value_heads": 1}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.2, 1.7], "long_factor": [1.5, 4.0, 9.0]}
MODELS = {
    "glm": ("GlmForCausalLM", GLM),
    "glm4": ("Glm4ForCausalLM", GLM),
    "gemma3_text": ("Gemma3ForCausalLM", GEMMA),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {"text_config": GEMMA | LINEAR, "vision_config": VISION, "mm_tokens_per_image": 4},
    ),
    "phi3": ("Phi3ForCausalLM", PHI | {"sliding_window": 33}),
    "phi3_longrope": (
        "Phi3ForCausalLM",
        PHI
        | {"rope_scaling": LONGROPE, "original_max_position_embeddings": SHORT_CONTEXT}
        | {"partial_rotary_factor": 0.75, "tie_word_embeddings": True},
    ),
    "smollm3": (
        "SmolLM3ForCausalLM",
        PHI | {"num_hidden_layers": 3, "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 21},
    ),
}
CHATGLM_NAMES = {
    r"model\.embed_tokens": "transformer.embedding.word_embeddings",
    r"model\.norm": "transformer.encoder.final_layernorm",
    r"model\.layers": "transformer.encoder.layers",
    "lm_head": "transformer.output_layer",
    r"self_attn\.q_proj": "self_attention.query_key_value",
    r"self_attn\.o_proj": "self_attention.dense",
    "gate_up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
}
CHATGLM = {
    "model_type": "chatglm",
    "architectures": ["ChatGLMModel"],
    "auto_map": {"AutoModel": "modeling_chatglm.ChatGLMForConditionalGeneration"},
    "padded_vocab_size": VOCAB_SIZE,
    "hidden_size": 20,
    "ffn_hidden_size": 27,
    "num_layers": 2,
    "num_attention_heads": 4,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
    "kv_channels": 12,
    "add_qkv_bias": True,
    "layernorm_epsilon": 1.5625e-07,
    "rope_ratio": 3,
    "original_rope": True,
    "seq_length": 512,
    "torch_dtype": "bfloat16",
}


def as_chatglm(tensors, join_a):
    """A glm's tensors in the vendor's layout. `join_a` makes one LoRA matrix A of those for q, k and v."""
    converted = {}
    for name, values in tensors.items():
        if "q_proj" in name:
            parts = [tensors[name.replace("q_proj", f"{letter}_proj")] for letter in "qkv"]
            values = join_a(parts) if "lora_A" in name else np.concatenate(parts)
        for ours, theirs in CHATGLM_NAMES.items():
            name = re.sub(ours, theirs, name)
        if "self_attn" not in name:
            converted[name] = values
    return converted


def write_chatglm():
    """transformers has no class for this layout, so it holds the glm model, whose results it must give."""
    source, folder = FOLDER / "glm", FOLDER / "chatglm"
    (folder / "adapter").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(CHATGLM, indent=2) + "\n")
    table = {"transformer.rotary_pos_emb.inv_freq": np.ones(3, np.float32)}
    save_file(as_chatglm(load_file(source / "model.safetensors"), None) | table, folder / "model.safetensors")
    for file, join_a in (("adapter/adapter_model.safetensors", lambda parts: parts[0]), ("gradients.safetensors", sum)):
        save_file(as_chatglm(load_file(source / file), join_a), folder / file)
    targets = ["query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"]
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "target_modules": targets}
    (folder / "adapter/adapter_config.json").write_text(json.dumps(settings) + "\n")


def record(name):
    import peft
    import torch
    import transformers

    (architecture, settings), folder = MODELS[name], FOLDER / name
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**json.loads(json.dumps(settings))))
    torch.manual_seed(0)
    for key, weight in model.named_parameters():
        weight.data.normal_(std=0.2 if weight.ndim == 1 else weight.shape[-1] ** -0.5)
        weight.data += float("norm" in key and "gemma" not in name)
    model.to(torch.bfloat16).save_pretrained(folder)
    model = kind.from_pretrained(folder, dtype=torch.float32)
    model.name_or_path = name  # PEFT would save the folder's path

    def logprobs(tokens):
        return model(torch.tensor([tokens])).logits[0].detach().log_softmax(-1)

    def scores(tokens):
        return [round(float(row[token]), 5) for row, token in zip(logprobs(tokens), TOKENS[1:], strict=False)]

    results = {"logprobs": scores(TOKENS)}
    if name == "phi3_longrope":
        results["short"], tokens, results["generated"] = scores(TOKENS[:SHORT_CONTEXT]), TOKENS[:PROMPT_LENGTH], []
        for _ in range(NEW_TOKENS):  # with no KV cache, so that each step rotates the whole text for its length
            logprob, token = logprobs(tokens)[-1].max(0)
            tokens = [*tokens, int(token)]
            results["generated"].append([int(token), round(float(logprob), 5)])

    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, target_modules=r"(?!.*vision).*_proj"))
    trained = {key.replace(".default", ""): value for key, value in model.named_parameters() if value.requires_grad}
    for weight in trained.values():
        weight.data.normal_(std=0.1)
    for key, weight in trained.items() if name == "glm" else ():  # as in chatglm's one matrix
        weight.data.copy_(trained[re.sub(r"[kv](?=_proj\.lora_A)", "q", key)])
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    samples, loss = make_samples(VOCAB_SIZE), 0
    for ids, labels in samples:
        logits = model(torch.tensor(ids[None])).logits[0]
        loss += torch.nn.functional.cross_entropy(logits, torch.tensor(labels), reduction="sum")
    loss /= sum(int((labels >= 0).sum()) for _, labels in samples)
    loss.backward()
    save_file({key: weight.grad.numpy() for key, weight in trained.items()}, folder / "gradients.safetensors")
    for unused in ("generation_config.json", "adapter/README.md"):
        (folder / unused).unlink(missing_ok=True)
    return results | {"loss": loss.item(), "adapted": scores(TOKENS)[-8:]}


def main():
    import peft
    import transformers

    shutil.rmtree(FOLDER, ignore_errors=True)
    results = {"versions": f"transformers {transformers.__version__}, peft {peft.__version__}"}
    results |= {name: record(name) for name in MODELS}
    write_chatglm()
    FILE.write_text("{\n" + ",\n".join(f'"{name}": {json.dumps(each)}' for name, each in results.items()) + "\n}\n")


if __name__ == "__main__":
    main()
