# Settings that follow other settings. This file lies under every root file, yours included.
actor:
  clip_ratio_low: ${.clip_ratio}
  clip_ratio_high: ${.clip_ratio}
ref:
  log_prob_max_token_len_per_gpu: ${actor.ppo_max_token_len_per_gpu}
  ulysses_sequence_parallel_size: ${actor.ulysses_sequence_parallel_size}
rollout:
  dtype: ${model.dtype}
  log_prob_max_token_len_per_gpu: ${actor.ppo_max_token_len_per_gpu}
critic:
  model:
    path: ${model.path}
    trust_remote_code: ${model.trust_remote_code}
  ppo_mini_batch_size: ${actor.ppo_mini_batch_size}
  ppo_epochs: ${actor.ppo_epochs}
  shuffle: ${actor.shuffle}
  use_dynamic_bsz: ${actor.use_dynamic_bsz}
  loss_agg_mode: ${actor.loss_agg_mode}
  loss_scale_factor: ${actor.loss_scale_factor}
reward:
  reward_kwargs:
    max_resp_len: ${data.max_response_length}
trainer:
  default_local_dir: checkpoints/${.project_name}/${.experiment_name}
distillation:
  log_prob_max_token_len_per_gpu: ${actor.ppo_max_token_len_per_gpu}
  distillation_loss:
    clip_ratio_low: ${.clip_ratio}
    clip_ratio_high: ${.clip_ratio}
