# Answer a file of prompts in the background, with two workers that share this machine's cores.
# yaml-language-server: $schema=../config.schema.json
base_config: ../qwen3/predict_qwen3.yaml
predict_data: prompts.jsonl
output_dir: ./output/answers
context:
  device_target: CPU

cluster:
  scheduler: local
  workers_per_node: 2  # each holds a copy of the model; one for each CPU socket is a good start
