"""Finding a job's problems before it runs."""
