"""The `mindlaunch export` commands."""
