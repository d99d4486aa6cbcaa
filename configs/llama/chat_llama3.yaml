# Chat with Llama 3.2 in the terminal.
# yaml-language-server: $schema=../config.schema.json
base_config: predict_llama3.yaml
run_mode: chat
predict_data: null
generation_config:
  max_new_tokens: 2048
