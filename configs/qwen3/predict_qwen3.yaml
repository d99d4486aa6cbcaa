# Answer a prompt with Qwen3, on an Ascend card if there is one and otherwise on the CPU.
# yaml-language-server: $schema=../config.schema.json
run_mode: predict
use_legacy: False
pretrained_model_dir: Qwen/Qwen3-0.6B  # a hub id or a local folder
load_checkpoint: ''  # a model folder here is used instead, and nothing is downloaded
trust_remote_code: False
padding_side: left

predict_data: 帮助我制定一份去上海的旅游攻略  # a prompt, a list of prompts, or a file of them
chat_template_kwargs:
  enable_thinking: False  # True lets the model reason first; give it more tokens then
generation_config:  # other settings come from the model's generation_config.json
  max_new_tokens: 512
