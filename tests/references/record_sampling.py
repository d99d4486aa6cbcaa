"""Record the distributions that transformers samples from, for the sampler's tests.

Run `python -m tests.references.record_sampling` in an environment with torch and transformers 5.
"""

import json
from pathlib import Path

import numpy as np

FILE = Path(__file__).with_name("sampling.json")
LOGITS = np.random.default_rng(0).normal(0, 3, 5000).astype(np.float32)
PROMPT = [int(token) for token in np.argsort(LOGITS)[[-1, -3, 0]]]
SETTINGS = [
    {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    {"temperature": 1.0, "top_p": 0.5},
    {"temperature": 1.5, "top_p": 0.8},
    {"temperature": 1.0, "top_k": 300},
    {"temperature": 1.2, "min_p": 0.1},
    {"temperature": 1.3, "top_k": 50, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.3},
]


def main():
    import torch
    import transformers

    steps = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    distributions = []
    for settings in SETTINGS:
        processors = transformers.LogitsProcessorList(
            step(settings[key]) for key, step in steps.items() if key in settings
        )
        chances = processors(torch.tensor([PROMPT]), torch.tensor(LOGITS[None]))[0].softmax(-1).tolist()
        distributions.append({token: round(chance, 6) for token, chance in enumerate(chances) if chance})
    FILE.write_text("[\n" + ",\n".join(map(json.dumps, distributions)) + "\n]\n")


if __name__ == "__main__":
    main()
