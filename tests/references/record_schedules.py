"""Record the learning rates that MindFormers gives.

Run `python -m tests.references.record_schedules` in an environment with mindformers.
"""

import json
from pathlib import Path

FILE = Path(__file__).with_name("schedules.json")
STEPS = 20
SCHEDULES = [
    {"type": "ConstantWarmUpLR", "warmup_steps": 4, "warmup_lr_init": 0.25},
    {"type": "LinearWithWarmUpLR", "warmup_ratio": 0.18},
    {"type": "linear", "warmup_steps": 0, "total_steps": 12},
    {"type": "CosineWithWarmUpLR", "warmup_ratio": 0.1, "lr_end": 0.1},
    {"type": "cosine", "warmup_steps": 3, "decay_steps": 15, "num_cycles": 1.5},
    {"type": "cosine", "decay_ratio": 0.5, "total_steps": 30},
    {"type": "PolynomialWithWarmUpLR", "warmup_steps": 2, "power": 2.0, "lr_end": 0.01},
    {"type": "polynomial", "warmup_steps": 2, "decay_steps": 25, "total_steps": 16},
]


def main():
    from launcher.vocab.library import import_mindformers

    import_mindformers()
    import mindspore
    from mindformers.core.lr import build_lr

    mindspore.set_context(mode=mindspore.PYNATIVE_MODE)
    lines = []
    for settings in SCHEDULES:
        schedule = build_lr({"learning_rate": 1.0, "total_steps": STEPS} | settings)
        rates = [float(schedule(mindspore.Tensor(step, mindspore.float32))) for step in range(STEPS)]
        lines.append(json.dumps([round(rate, 7) for rate in rates]))
    FILE.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()
