model_engine: dp
model:
  path: model
  dtype: float32
  enable_gradient_checkpointing: true
  custom_chat_template: null
actor:
  ppo_mini_batch_size: 2
  ppo_epochs: 1
  loss_agg_mode: token-mean
  loss_scale_factor: null
  use_dynamic_bsz: true
  ppo_max_token_len_per_gpu: null
  ppo_micro_batch_size_per_gpu: null
  ppo_micro_batch_size: null
  optim:
    lr: 0.001
    betas:
    - 0.9
    - 0.999
    weight_decay: 0.01
    clip_grad: 1.0
    lr_scheduler_type: constant
    lr_warmup_steps: -1
    lr_warmup_steps_ratio: 0.0
    min_lr_ratio: 0.0
    num_cycles: 0.5
    zero_indexed_step: true
  clip_ratio: 0.2
  clip_ratio_low: 0.2
  clip_ratio_high: 0.2
  clip_ratio_c: 3.0
  tau_pos: 1.0
  tau_neg: 1.05
  entropy_coeff: 0.0
  use_kl_loss: false
  kl_loss_coef: 0.001
  kl_loss_type: low_var_kl
  policy_loss:
    loss_mode: vanilla
    clip_cov_ratio: 0.0002
    clip_cov_lb: 1.0
    clip_cov_ub: 5.0
    kl_cov_ratio: 0.0002
    ppo_kl_coef: 0.1
    dro_beta: null
  checkpoint:
    async_save: false
ref:
  log_prob_max_token_len_per_gpu: null
rollout:
  name: hf
  mode: async
  n: 1
  temperature: 1.0
  top_k: -1
  top_p: 1.0
  ignore_eos: false
  dtype: float32
  max_num_seqs: 256
  log_prob_max_token_len_per_gpu: null
  max_logprob_gap: 0.5
  tensor_model_parallel_size: 1
  gpu_memory_utilization: 0.5
  enforce_eager: false
  val_kwargs:
    n: 1
    do_sample: false
    temperature: 0.0
    top_k: -1
    top_p: 1.0
  engine_kwargs:
    vllm: {}
critic:
  ppo_mini_batch_size: 2
  ppo_epochs: 1
  loss_agg_mode: token-mean
  loss_scale_factor: null
  use_dynamic_bsz: true
  ppo_max_token_len_per_gpu: null
  ppo_micro_batch_size_per_gpu: null
  ppo_micro_batch_size: null
  optim:
    lr: 1.0e-05
    betas:
    - 0.9
    - 0.999
    weight_decay: 0.01
    clip_grad: 1.0
    lr_scheduler_type: constant
    lr_warmup_steps: -1
    lr_warmup_steps_ratio: 0.0
    min_lr_ratio: 0.0
    num_cycles: 0.5
    zero_indexed_step: true
  enable: null
  cliprange_value: 0.5
  model:
    path: model
    enable_gradient_checkpointing: true
data:
  train_files:
  - train.jsonl
  val_files: []
  train_max_samples: -1
  val_max_samples: -1
  train_batch_size: 2
  max_prompt_length: 16
  max_response_length: 6
  filter_overlong_prompts: false
  truncation: error
  shuffle: true
  seed: null
  prompt_key: prompt
  answer_key: reward_model.ground_truth
  reward_fn_key: data_source
  default_source: null
  system_prompt: null
  prompt_suffix: null
  apply_chat_template_kwargs: {}
  custom_cls:
    path: null
    name: null
reward:
  num_workers: 0
  timeout: 60.0
  timeout_score: 0.0
  gsm8k_method: value
  custom_reward_function:
    path: null
    name: compute_score
    reward_kwargs: {}
  reward_manager:
    name: naive
  reward_model:
    enable: false
    model_path: null
    label: null
    weight: 1.0
    add_rule_reward: false
    micro_batch_size_per_gpu: 16
  reward_kwargs:
    max_resp_len: 6
    overlong_buffer_cfg:
      enable: false
      len: 128
      penalty_factor: 1.0
algorithm:
  adv_estimator: gae
  gamma: 1.0
  lam: 1.0
  norm_adv_by_std_in_grpo: true
  gdpo_reward_keys: []
  gdpo_reward_weights: []
  use_kl_in_reward: true
  kl_penalty: kl
  kl_ctrl:
    type: adaptive
    kl_coef: 0.001
    target_kl: 0.1
    horizon: 10
  rollout_correction:
    rollout_is: null
    rollout_is_threshold: 2.0
    rollout_is_batch_normalize: false
    rollout_rs: null
    rollout_rs_threshold: null
    bypass_mode: false
    loss_type: ppo_clip
  filter_groups:
    enable: false
    metric: reward
    max_num_gen_batches: 0
trainer:
  seed: 0
  total_epochs: 30
  total_training_steps: 2
  critic_warmup: 0
  max_skipped_updates: 3
  val_before_train: true
  test_freq: -1
  val_only: false
  project_name: picoverl
  experiment_name: run
  default_local_dir: run
  rollout_data_dir: run/rollouts
  export_dtype: float32
  logger:
  - console
  save_freq: 2
  max_actor_ckpt_to_keep: null
  resume_mode: auto
  resume_from_path: null
  nnodes: null
  n_gpus_per_node: null
  nccl_timeout: 7200
