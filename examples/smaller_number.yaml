# GRPO teaches a base model to compare numbers:
# python train_ppo.py --config-path examples --config-name smaller_number
defaults:
  - ppo_trainer
  - _self_
model:
  path: HuggingFaceTB/SmolLM2-135M
  enable_gradient_checkpointing: false
data:
  custom_cls:
    path: examples/smaller_number.py
    name: problems
  train_files: train
  val_files: val
  train_batch_size: 8
  max_prompt_length: 32
  max_response_length: 2
rollout:
  n: 8
  temperature: 0.7
  ignore_eos: true  # a base model does not stop after its answer
reward:
  custom_reward_function:
    path: examples/smaller_number.py
algorithm:
  adv_estimator: grpo
actor:
  ppo_mini_batch_size: ${data.train_batch_size}
  optim:
    lr: 2e-5
trainer:
  total_training_steps: 25
  experiment_name: smaller_number
  default_local_dir: null
