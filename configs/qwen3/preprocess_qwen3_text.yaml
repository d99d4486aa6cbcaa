# Turn documents into Megatron's files for pre-training, output_dir/train.bin and train.idx.
# yaml-language-server: $schema=../config.schema.json
run_mode: preprocess
use_legacy: False
pretrained_model_dir: Qwen/Qwen3-0.6B  # only its tokenizer is downloaded
output_dir: ./output/qwen3_text

train_dataset:
  data_loader:
    type: HFDataLoader
    data_files: corpus/*.jsonl  # one document a row, under text
    handler:
      - type: TextDataHandler
        eod_token: <|endoftext|>  # Qwen's between documents; its eos_token ends a chat turn
preprocess:
  format: megatron
