"""Record transformers' loss and token accuracy for SmolLM2 on two small sources. Needs torch.

python -m tests.references.record_evaluation
"""

import json
from pathlib import Path

from tests.models import SMOLLM2

FILE = Path(__file__).with_name("evaluation.json")
SOURCES = {
    "chats.jsonl": [
        ["Name a planet.", "Mars is a planet.", "And a moon?", "Phobos goes around it."],
        ["你好，你是谁？", "我是一个语言模型。"],
    ],
    "sums.jsonl": [[f"What is {a} plus {b}?", f"{a} plus {b} is {a + b}."] for a, b in ((2, 3), (17, 25), (140, 9))],
}


def messages(turns):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(turns)]


def main():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(SMOLLM2), AutoModelForCausalLM.from_pretrained(SMOLLM2).float()
    results = {}
    for name, chats in SOURCES.items():
        results[name] = totals = {"tokens": 0, "loss": 0.0, "correct": 0}
        for chat in map(messages, chats):
            ids = torch.tensor([tokenizer.apply_chat_template(chat)])
            labels = torch.full_like(ids, -100)
            for turn in range(1, len(chat), 2):
                start = len(tokenizer.apply_chat_template(chat[:turn], add_generation_prompt=True))
                end = len(tokenizer.apply_chat_template(chat[: turn + 1])) - 1  # a newline follows the end token
                labels[0, start:end] = ids[0, start:end]
            output, count = model(ids, labels=labels), int((labels != -100).sum())
            totals["tokens"] += count
            totals["loss"] += output.loss.item() * count
            totals["correct"] += int((output.logits[0, :-1].argmax(-1) == labels[0, 1:]).sum())
    FILE.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
