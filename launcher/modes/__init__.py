"""A module for each run_mode."""
