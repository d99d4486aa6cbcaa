"""Scheduling, KV blocks and sampling: NumPy and token ids, with no framework and no text."""
