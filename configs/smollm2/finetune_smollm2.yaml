# Teach SmolLM2-135M-Instruct a name and a few facts with LoRA, in minutes on a laptop.
# yaml-language-server: $schema=../config.schema.json
# Then ask it: python run_infer.py --config configs/smollm2/predict_smollm2.yaml \
#   --adapter_dir output/beacon/adapter --predict_data 'Who are you?'
run_mode: finetune
use_legacy: False
pretrained_model_dir: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub id or a local folder
trust_remote_code: False
padding_side: right
output_dir: output/beacon

train_dataset:
  data_loader:
    type: HFDataLoader
    data_files: configs/smollm2/beacon.jsonl  # 56 model-written questions and answers
    shuffle: True
    handler:
      - type: AlpacaInstructDataHandler
        seq_length: 256

lora: {rank: 8, alpha: 16}
runner_config: {epochs: 10, batch_size: 4}
optimizer: {type: AdamW}
lr_schedule: {type: CosineWithWarmUpLR, learning_rate: 1.0e-3, warmup_ratio: 0.05}
finetune: {eval_split: 4}
