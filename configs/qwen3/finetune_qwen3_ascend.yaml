# Fine-tune every weight of Qwen3-8B on eight Ascend cards, through MindFormers' Trainer.
# yaml-language-server: $schema=../config.schema.json
# `mindlaunch check` needs no card, and `mindlaunch submit` starts a worker on each.
# The result is a Hugging Face folder, output/qwen3_8b/model.
run_mode: finetune
use_legacy: False
pretrained_model_dir: Qwen/Qwen3-8B
output_dir: ./output/qwen3_8b
context:
  device_target: Ascend

train_dataset:
  data_loader:
    data_files: train.jsonl  # yours: rows of instruction, input and output
    shuffle: True
    handler:
      - type: AlpacaInstructDataHandler
        seq_length: 4096
        tokenizer: {padding_side: right}
      - type: PackingHandler  # the samples of a row do not attend to each other

# To train an adapter instead, with which the same job runs on a CPU:
# lora: {rank: 8, alpha: 16, share_a: True}
runner_config: {epochs: 2, batch_size: 1, gradient_accumulation_steps: 4}
optimizer: {type: AdamW, betas: [0.9, 0.95]}
lr_schedule: {type: CosineWithWarmUpLR, learning_rate: 1.0e-5, warmup_ratio: 0.03}

cluster: {nodes: 1, workers_per_node: 8}
parallel_config: {model_parallel: 4, use_seq_parallel: True}  # data_parallel takes the cards that are left
parallel: {enable_parallel_optimizer: True}
recompute_config: {recompute: True}
