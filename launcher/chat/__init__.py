"""Conversations become prompts and training samples through the model's chat template, and tokens become replies."""
