"""Model folders with seeded random weights, for tests, reference scripts and benchmarks."""

import json
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

ROOT = Path(__file__).parent.parent
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

TINY = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "eos_token_id": 2,
}
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tensor_shapes(config):
    """Written apart from the product's table, so that each checks the other."""
    hidden, inner, family = config["hidden_size"], config["intermediate_size"], config["model_type"]
    head = config.get("head_dim") or hidden // config["num_attention_heads"]
    q, kv = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    attention = {"q": (q, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, q)}
    mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    layer = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    for name, shape in attention.items():
        layer[f"self_attn.{name}_proj.weight"] = shape
        if config.get("attention_bias") or (family == "qwen2" and name != "o"):
            layer[f"self_attn.{name}_proj.bias"] = shape[:1]
    for name, shape in mlp.items():
        layer[f"mlp.{name}_proj.weight"] = shape
        if config.get("mlp_bias"):
            layer[f"mlp.{name}_proj.bias"] = shape[:1]
    if family == "qwen3":
        layer |= {"self_attn.q_norm.weight": (head,), "self_attn.k_norm.weight": (head,)}
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    return shapes


def random_tensor(name, shape, dtype):
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    values = 1 + values / 10 if "norm" in name else values * np.float32(shape[-1] ** -0.5)
    return values.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def write_model(folder, shards=1, **changes):
    """Write config.json and the weights of TINY with `changes` laid over it. None removes a key."""
    config = {key: value for key, value in (TINY | changes).items() if value is not None}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    shapes, dtype = list(tensor_shapes(config).items()), config.get("torch_dtype") or config["dtype"]
    weight_map = {}
    for shard in range(shards):
        file = "model.safetensors" if shards == 1 else f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        tensors = {name: random_tensor(name, shape, dtype) for name, shape in shapes[shard::shards]}
        save_file(tensors, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def run_operators_on_this_thread():
    """On a busy machine, handing a tiny model's operators to MindSpore's threads takes far longer than they do."""
    import mindspore

    with suppress(RuntimeError):  # it can be set only before the first operator runs
        mindspore.device_context.cpu.op_tuning.threads_num(1)
    mindspore._c_expression.disable_multi_thread()


@contextmanager
def mindspore_mode(mode):
    """Run a block in this mode, and check that it changes nothing in MindSpore's context."""
    import mindspore

    def settings():
        return [mindspore.get_context(key) for key in ("mode", "device_target", "runtime_num_threads")]

    previous = mindspore.get_context("mode")
    mindspore.set_context(mode=mode)
    try:
        before = settings()
        yield
        assert settings() == before
    finally:
        mindspore.set_context(mode=previous)


def write_tokenizer(folder, chat_template=CHATML):
    """Byte-level BPE with 300 tokens, of which ids 0 to 2 are special. Pad equals eos, as in SmolLM2."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["the user asks and the assistant answers, as the system says. Hello world"], trainer)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    if chat_template:
        settings["chat_template"] = chat_template
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    return folder
