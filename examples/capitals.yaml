# A root file of your own: python train_ppo.py --config-path examples --config-name capitals
defaults:
  - ppo_trainer
  - _self_
data:
  train_files: examples/capitals.csv
  prompt_key: question
  answer_key: answer
  train_batch_size: 4
  max_prompt_length: 128
  max_response_length: 24
reward:
  custom_reward_function:
    path: examples/my_reward.py
algorithm:
  adv_estimator: grpo
rollout:
  n: 8
actor:
  ppo_mini_batch_size: 4
  optim:
    lr: 1e-5
trainer:
  total_epochs: 3
  experiment_name: capitals
