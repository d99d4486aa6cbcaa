"""Record what transformers computes in float32, for the decoder's parity tests.

Run `python -m tests.references.record_decoder` in an environment with torch and transformers 5.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

from tests.models import SMOLLM2, write_model

FILE = Path(__file__).with_name("decoder.json")
TOKENS = np.random.default_rng(0).integers(0, 300, 100).tolist()

LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "head_dim": None}
MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
QWEN2 = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "head_dim": None}
VERSION_5 = {"torch_dtype": None, "dtype": "bfloat16", "rope_theta": None}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}

MODELS = {
    "qwen3": {},
    "qwen3 tied and sharded": {"tie_word_embeddings": True, "shards": 3},
    "qwen3 yarn": {"rope_scaling": YARN},
    "qwen3 saved by transformers 5": VERSION_5
    | {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "use_sliding_window": True,
        "sliding_window": 40,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "qwen2": QWEN2 | {"sliding_window": 8, "use_sliding_window": False, "max_window_layers": 0},
    "qwen2 upper window": QWEN2 | {"sliding_window": 20, "use_sliding_window": True, "max_window_layers": 1},
    "qwen2 tuned yarn": QWEN2
    | VERSION_5
    | {
        "rope_parameters": YARN
        | {"rope_theta": 5e4, "beta_fast": 8.0, "mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False}
    },
    "llama2 in float16": LLAMA | {"num_key_value_heads": 4, "torch_dtype": "float16"},
    "llama linear": LLAMA | {"rope_scaling": {"type": "linear", "factor": 2.0}, "torch_dtype": "float32"},
    "llama3": LLAMA | {"rope_scaling": LLAMA3 | {"rope_type": "llama3"}, "rope_theta": 5e5, "head_dim": 64},
    "llama with biases and odd sizes": LLAMA
    | {
        "attention_bias": True,
        "mlp_bias": True,
        "hidden_size": 70,
        "intermediate_size": 101,
        "vocab_size": 301,
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
    },
    "mistral window": MISTRAL | {"sliding_window": 33, "head_dim": 80},
}

PROMPTS = [
    "What is the capital of France?",
    "Explain photosynthesis to a child.",
    "Write a Python function that reverses a linked list.",
    "帮助我制定一份去上海的旅游攻略",
    "Translate into German: the weather is lovely today.",
    "What is 17 times 23? Show your steps.",
    "Write a short poem about a lighthouse.",
    "List five tips for better sleep.",
    "Fix the grammar: Me and him goes to the store yesterday and buyed three apple.",
    "Summarize: The committee met on Monday, argued about the budget for three hours, and agreed to meet again.",
    "Give me a JSON object that describes a book.",
    "Why is the sky blue?",
    "¿Cuál es la mejor manera de aprender a nadar?",
    "Write an SQL query for the ten best-selling products.",
    "Tell me a story about a robot who keeps bees. 🐝",
    "Compare TCP and UDP.",
    "Draft a polite email that declines a meeting.",
    "How do I bake bread without yeast?",
    "  \n\nContinue the sequence: 2, 3, 5, 7, 11,",
    "Repeat this twenty times: " + "all work and no play " * 30,
]


def main():
    import torch
    import transformers
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_grad_enabled(False)
    logprobs = {}
    for name, changes in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            model = AutoModelForCausalLM.from_pretrained(write_model(Path(folder), **changes), dtype=torch.float32)
            rows = model(torch.tensor([TOKENS])).logits[0].log_softmax(-1)
            logprobs[name] = [round(float(row[token]), 5) for row, token in zip(rows, TOKENS[1:], strict=False)]

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    greedy = []
    for prompt in PROMPTS:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        greedy.append(model.generate(**inputs, max_new_tokens=64, do_sample=False)[0, -64:].tolist())

    lines = [f'"versions": "transformers {transformers.__version__}, torch {torch.__version__}"']
    lines += [f"{json.dumps(name)}: {json.dumps(values)}" for name, values in (logprobs | {"greedy": greedy}).items()]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
