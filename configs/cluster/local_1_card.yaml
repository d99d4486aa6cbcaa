# Answer a file of prompts in the background, on one Ascend card.
# yaml-language-server: $schema=../config.schema.json
base_config: ../qwen3/predict_qwen3.yaml
predict_data: prompts.jsonl
output_dir: ./output/answers
context:
  device_target: Ascend

cluster:
  scheduler: local
  workers_per_node: 1
