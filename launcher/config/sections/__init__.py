"""The typed sections of a job's YAML file."""
