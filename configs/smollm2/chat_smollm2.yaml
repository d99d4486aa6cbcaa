# Chat with SmolLM2-135M-Instruct in the terminal.
# yaml-language-server: $schema=../config.schema.json
base_config: predict_smollm2.yaml
run_mode: chat
predict_data: null
generation_config:
  max_new_tokens: 512
