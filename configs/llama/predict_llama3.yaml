# Answer a prompt with Llama 3.2. The hub's copy is gated: accept its licence and set HF_TOKEN, or name a local folder.
# yaml-language-server: $schema=../config.schema.json
run_mode: predict
use_legacy: False
pretrained_model_dir: meta-llama/Llama-3.2-1B-Instruct  # a hub id or a local folder
trust_remote_code: False
padding_side: left

predict_data: Plan a three-day trip to Shanghai.  # a prompt, a list of prompts, or a file of them
generation_config:  # other settings come from the model's generation_config.json
  max_new_tokens: 512
