# @package _global_
# On-policy distillation: SmolLM2-360M teaches SmolLM2-135M, with no reward.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  enable_gradient_checkpointing: false
data:
  train_files: builtin:questions
  val_files: builtin:questions
  system_prompt: Answer briefly.
  train_batch_size: 12
  max_prompt_length: 64
  max_response_length: 16
rollout:
  n: 2
  val_kwargs:
    n: 4
    do_sample: true
    temperature: 1.0
distillation:
  enabled: true
  teacher_models:
    teacher_model:
      model_path: HuggingFaceTB/SmolLM2-360M-Instruct
  distillation_loss:
    loss_mode: reverse_kl_topk
    topk: 64
    use_task_rewards: false
actor:
  ppo_mini_batch_size: ${data.train_batch_size}
  optim:
    lr: 5e-5
    lr_warmup_steps: 3
    lr_scheduler_type: cosine
trainer:
  total_training_steps: 80
  test_freq: 40
  experiment_name: distill
  default_local_dir: null
