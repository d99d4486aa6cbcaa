"""The `mindlaunch` command: parse, dispatch, print."""
