"""Training on Ascend: MindFormers' Trainer, fed by our handlers. `run.py` shows the order of things."""
