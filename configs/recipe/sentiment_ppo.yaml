# @package _global_
# PPO with a critic and a reward model: teach a base model to finish reviews kindly.
model:
  path: distilbert/distilgpt2
  head_dtype: float32  # GPT-2's logits are so large that bfloat16 rounds them by up to 0.25
  enable_gradient_checkpointing: false
data:
  train_files: builtin:reviews
  val_files: builtin:reviews
  train_batch_size: 32
  max_prompt_length: 32
  max_response_length: 16
rollout:
  val_kwargs:
    do_sample: true
    temperature: 1.0
reward:
  reward_model:
    enable: true
    model_path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
actor:
  ppo_mini_batch_size: ${data.train_batch_size}
  optim:
    lr: 1.5e-5
critic:
  ppo_mini_batch_size: 8
  model:
    enable_gradient_checkpointing: false
  optim:
    lr: 5e-5
algorithm:
  adv_estimator: gae
  lam: 0.95
  use_kl_in_reward: true
  kl_ctrl:
    kl_coef: 0.01
trainer:
  total_training_steps: 40
  test_freq: 10
  experiment_name: sentiment_ppo
  default_local_dir: null
