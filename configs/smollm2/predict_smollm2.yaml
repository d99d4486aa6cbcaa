# Answer a prompt with SmolLM2-135M-Instruct, a 270 MB model that any laptop runs.
# yaml-language-server: $schema=../config.schema.json
run_mode: predict
use_legacy: False
pretrained_model_dir: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub id or a local folder
trust_remote_code: False
padding_side: left

predict_data: What is the capital of France?  # a prompt, a list of prompts, or a file of them
generation_config:
  max_new_tokens: 128
  do_sample: False
