"""Inference for `use_legacy` models, which run only through their own `generate`."""
