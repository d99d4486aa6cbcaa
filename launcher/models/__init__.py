"""The model families, and what a config.json says about a model."""
