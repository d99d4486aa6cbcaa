# Answer a file of prompts on eight Ascend cards, each with its own copy of the model.
# yaml-language-server: $schema=../config.schema.json
base_config: local_1_card.yaml

cluster:
  workers_per_node: 8

# For a model that does not fit on one card, split one copy over the eight:
# parallel_config:
#   model_parallel: 8
