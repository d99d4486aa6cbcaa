"""One module for each run_mode, and what they keep under output_dir."""
