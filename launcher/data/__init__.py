"""Data files become records, records become samples of tokens, and samples become training rows."""
