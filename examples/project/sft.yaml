# A few steps on the easiest level, which teach the model to answer with the number alone.
defaults:
  - ppo_trainer
  - _self_
model:
  dtype: float32  # bfloat16 would round away much of what six small steps change
data:
  train_files: runs/project/sft.jsonl
  val_files: runs/project/sft_val.jsonl
  messages_key: messages
  train_batch_size: 16
actor:
  optim:
    lr: 2e-5
trainer:
  total_training_steps: 6
  default_local_dir: runs/project/sft
