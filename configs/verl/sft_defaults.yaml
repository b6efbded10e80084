# What verl's SFT command assumes. This lies under any command that has one of its keys.
data:
  messages_key: messages
  train_batch_size: 256
  # A conversation may have the sum of these, which is verl's data.max_length.
  max_prompt_length: 512
  max_response_length: 512
actor:
  ppo_micro_batch_size_per_gpu: 4
  optim:
    lr: 1e-3
trainer:
  total_epochs: 4
  seed: 1
