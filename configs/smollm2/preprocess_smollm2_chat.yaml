# Turn conversations into training rows, in output_dir/train.parquet.
# Look at them first: mindlaunch data preview --config THIS_FILE
# yaml-language-server: $schema=../config.schema.json
run_mode: preprocess
use_legacy: False
pretrained_model_dir: HuggingFaceTB/SmolLM2-135M-Instruct
padding_side: right
output_dir: ./output/smollm2_chat

train_dataset:
  data_loader:
    type: HFDataLoader
    data_files: chats.jsonl  # OpenAI's messages or ShareGPT's conversations
    on_error: skip  # a malformed row goes to output_dir/rejects.jsonl
    handler:
      - type: ChatDataHandler
        seq_length: 2048
        too_long: drop
