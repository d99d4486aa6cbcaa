# Turn Alpaca rows into packed training rows, in output_dir/train.parquet.
# Look at them first: mindlaunch data preview --config THIS_FILE
# yaml-language-server: $schema=../config.schema.json
run_mode: preprocess
use_legacy: False
pretrained_model_dir: Qwen/Qwen3-0.6B  # only its tokenizer is downloaded
padding_side: right
output_dir: ./output/qwen3_alpaca

train_dataset:
  data_loader:
    type: HFDataLoader
    data_files: train.jsonl  # instruction, input and output; JSON, CSV, Parquet, globs and gzip work too
    handler:
      - type: AlpacaInstructDataHandler
        seq_length: 4096
      - type: PackingHandler
        seq_length: 4096
