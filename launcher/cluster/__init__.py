"""Running a job on several workers: through msrun, Slurm or Kubernetes."""
