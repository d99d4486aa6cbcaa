"""A model folder: where it is, what model it describes, and its weights."""
