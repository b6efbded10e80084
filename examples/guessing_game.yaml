# A game: python train_ppo.py --config-path examples --config-name guessing_game
defaults:
  - ppo_trainer
  - _self_
model:
  enable_gradient_checkpointing: false
data:
  train_files: examples/guessing_game.csv
  val_files: examples/guessing_game.csv
  answer_key: secret
  system_prompt: Reply with one digit.
  train_batch_size: 9
  max_prompt_length: 64
  max_response_length: 64
rollout:
  n: 4
  val_kwargs: {n: 16, do_sample: true, temperature: 1.0}
  multi_turn:
    enable: true
    environment:
      path: examples/guessing_game.py
    max_assistant_turns: 3
    max_turn_length: 1
algorithm:
  adv_estimator: grpo
actor:
  ppo_mini_batch_size: ${data.train_batch_size}
  entropy_coeff: 0.01
  optim:
    lr: 2e-5
trainer:
  total_training_steps: 40
  test_freq: 10
  experiment_name: guessing_game
  default_local_dir: null
