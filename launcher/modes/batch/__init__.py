"""The files of a batch of prompts: what `predict` reads and what it writes."""
