# Answer a file of prompts on four Slurm nodes of eight Ascend cards.
# yaml-language-server: $schema=../config.schema.json
base_config: local_8_cards.yaml

cluster:
  scheduler: slurm
  nodes: 4
  cpus_per_worker: 8
  time_limit_minutes: 720  # the job then goes back to the queue, and resumes
  setup:
    - source /usr/local/Ascend/ascend-toolkit/set_env.sh
  slurm:  # sites name these differently: see `sinfo -o "%P %G"`
    partition: npu
    gres: npu:8
