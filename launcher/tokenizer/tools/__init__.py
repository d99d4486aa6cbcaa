"""The `mindlaunch tokenizer` commands: check, add tokens and export."""
