model_engine: dp
model:
  path: model
  dtype: float32
  enable_gradient_checkpointing: true
  custom_chat_template: null
  compile: false
  enable_activation_offload: false
  tokenizer_path: null
  override_config: {}
  trust_remote_code: false
  lora_rank: 0
  lora_alpha: 16.0
  target_modules:
  - all-linear
  exclude_modules: []
  lora_adapter_path: null
  external_lib: null
actor:
  megatron:
    param_offload: false
    optimizer_offload: false
    tensor_model_parallel_size: 1
    expert_model_parallel_size: 1
    context_parallel_size: 1
    pipeline_model_parallel_size: 1
    router_replay:
      mode: disabled
  veomni:
    param_offload: false
    optimizer_offload: false
    expert_parallel_size: 1
    ulysses_parallel_size: 1
    fsdp_size: -1
    enable_fsdp_offload: false
    router_replay:
      mode: disabled
  torchtitan:
    param_offload: false
    optimizer_offload: false
    tensor_parallel_size: 1
    expert_parallel_size: 1
    context_parallel_size: 1
    pipeline_parallel_size: 1
    data_parallel_replicate_size: 1
    data_parallel_shard_size: 1
  ppo_mini_batch_size: 2
  ppo_epochs: 1
  shuffle: false
  loss_agg_mode: token-mean
  loss_scale_factor: null
  use_dynamic_bsz: true
  ppo_max_token_len_per_gpu: null
  ppo_micro_batch_size_per_gpu: null
  ppo_micro_batch_size: null
  ulysses_sequence_parallel_size: 1
  optim:
    optimizer: AdamW
    optimizer_impl: torch.optim
    override_optimizer_config: null
    lr: 0.001
    betas:
    - 0.9
    - 0.999
    eps: 1.0e-05
    weight_decay: 0.01
    clip_grad: 1.0
    lr_scheduler_type: constant
    lr_warmup_steps: -1
    lr_warmup_steps_ratio: 0.0
    min_lr_ratio: 0.0
    min_lr: 0.0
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
  mask_truncated_completions: false
  freeze_vision_tower: false
  policy_loss:
    loss_mode: vanilla
    clip_cov_ratio: 0.0002
    clip_cov_lb: 1.0
    clip_cov_ub: 5.0
    kl_cov_ratio: 0.0002
    ppo_kl_coef: 0.1
    dro_beta: null
  fsdp_config:
    fsdp_size: -1
    reshard_after_forward: true
    forward_prefetch: false
    param_offload: false
    offload_policy: false
    optimizer_offload: false
  checkpoint:
    async_save: false
ref:
  megatron:
    param_offload: false
    optimizer_offload: false
    tensor_model_parallel_size: 1
    expert_model_parallel_size: 1
    context_parallel_size: 1
    pipeline_model_parallel_size: 1
    router_replay:
      mode: disabled
  veomni:
    param_offload: false
    optimizer_offload: false
    expert_parallel_size: 1
    ulysses_parallel_size: 1
    fsdp_size: -1
    enable_fsdp_offload: false
    router_replay:
      mode: disabled
  torchtitan:
    param_offload: false
    optimizer_offload: false
    tensor_parallel_size: 1
    expert_parallel_size: 1
    context_parallel_size: 1
    pipeline_parallel_size: 1
    data_parallel_replicate_size: 1
    data_parallel_shard_size: 1
  log_prob_max_token_len_per_gpu: null
  ulysses_sequence_parallel_size: 1
  fsdp_config:
    fsdp_size: -1
    reshard_after_forward: true
    forward_prefetch: false
    param_offload: false
    offload_policy: false
rollout:
  name: hf
  server_urls: []
  enable_rollout_routing_replay: false
  mode: async
  n: 3
  temperature: 0.8
  top_k: -1
  top_p: 1.0
  stop: []
  ignore_eos: false
  dtype: float32
  max_num_seqs: 256
  log_prob_max_token_len_per_gpu: null
  max_logprob_gap: 0.5
  tensor_model_parallel_size: 1
  gpu_memory_utilization: 0.5
  enforce_eager: false
  limit_images: null
  nnodes: 0
  n_gpus_per_node: null
  val_kwargs:
    n: 1
    do_sample: null
    temperature: null
    top_k: -1
    top_p: 1.0
  multi_turn:
    enable: true
    function_tool_path: null
    tool_config_path: null
    format: auto
    max_assistant_turns: 4
    max_user_turns: null
    max_turn_length: 7
    max_parallel_calls: 1
    max_tool_response_length: 256
    tool_response_truncate_side: middle
    timeout: 30.0
    isolation: thread
    environment:
      path: environments.py
      name: Environment
      call_reset: false
  engine_kwargs:
    vllm: {}
critic:
  megatron:
    param_offload: false
    optimizer_offload: false
    tensor_model_parallel_size: 1
    expert_model_parallel_size: 1
    context_parallel_size: 1
    pipeline_model_parallel_size: 1
    router_replay:
      mode: disabled
  veomni:
    param_offload: false
    optimizer_offload: false
    expert_parallel_size: 1
    ulysses_parallel_size: 1
    fsdp_size: -1
    enable_fsdp_offload: false
    router_replay:
      mode: disabled
  torchtitan:
    param_offload: false
    optimizer_offload: false
    tensor_parallel_size: 1
    expert_parallel_size: 1
    context_parallel_size: 1
    pipeline_parallel_size: 1
    data_parallel_replicate_size: 1
    data_parallel_shard_size: 1
  ppo_mini_batch_size: 2
  ppo_epochs: 1
  shuffle: false
  loss_agg_mode: token-mean
  loss_scale_factor: null
  use_dynamic_bsz: true
  ppo_max_token_len_per_gpu: null
  ppo_micro_batch_size_per_gpu: null
  ppo_micro_batch_size: null
  ulysses_sequence_parallel_size: 1
  optim:
    optimizer: AdamW
    optimizer_impl: torch.optim
    override_optimizer_config: null
    lr: 1.0e-05
    betas:
    - 0.9
    - 0.999
    eps: 1.0e-05
    weight_decay: 0.01
    clip_grad: 1.0
    lr_scheduler_type: constant
    lr_warmup_steps: -1
    lr_warmup_steps_ratio: 0.0
    min_lr_ratio: 0.0
    min_lr: 0.0
    num_cycles: 0.5
    zero_indexed_step: true
  enable: null
  cliprange_value: 0.5
  model:
    path: model
    enable_gradient_checkpointing: true
    enable_activation_offload: false
    override_config: {}
    trust_remote_code: false
  fsdp:
    fsdp_size: -1
    reshard_after_forward: true
    forward_prefetch: false
    param_offload: false
    offload_policy: false
    optimizer_offload: false
data:
  train_files:
  - train.jsonl
  val_files: []
  train_max_samples: -1
  val_max_samples: -1
  train_batch_size: 2
  gen_batch_size: null
  max_prompt_length: 32
  max_response_length: 40
  filter_overlong_prompts: false
  truncation: error
  shuffle: true
  seed: null
  prompt_key: prompt
  messages_key: null
  continue_final_message: false
  answer_key: reward_model.ground_truth
  reward_fn_key: data_source
  default_source: null
  system_prompt: null
  prompt_suffix: null
  apply_chat_template_kwargs: {}
  image_key: images
  video_key: videos
  audio_key: audios
  mm_processor_kwargs: {}
  custom_cls:
    path: null
    name: null
  sampler:
    path: null
    name: Sampler
reward:
  num_workers: 0
  timeout: 60.0
  timeout_score: 0.0
  max_retries: 3
  error_score: null
  max_concurrent: 64
  max_rpm: null
  reward_weights: []
  gsm8k_method: value
  custom_reward_function:
    path: scorers.py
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
    trust_remote_code: false
    fsdp_config:
      fsdp_size: -1
      reshard_after_forward: true
      forward_prefetch: false
      param_offload: false
      offload_policy: false
  reward_kwargs:
    max_resp_len: 40
    overlong_buffer_cfg:
      enable: false
      len: 128
      penalty_factor: 1.0
  sandbox_fusion:
    url: null
    max_concurrent: 64
    memory_limit_mb: 1024
algorithm:
  adv_estimator: grpo
  gamma: 1.0
  lam: 1.0
  norm_adv_by_std_in_grpo: true
  gdpo_reward_keys: []
  gdpo_reward_weights: []
  use_kl_in_reward: false
  kl_penalty: kl
  kl_ctrl:
    type: fixed
    kl_coef: 0.001
    target_kl: 0.1
    horizon: 10000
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
distillation:
  enabled: false
  teacher_models: {}
  teacher_key: data_source
  log_prob_max_token_len_per_gpu: null
  distillation_loss:
    loss_mode: k3
    topk: 32
    use_task_rewards: true
    distillation_loss_coef: 1.0
    loss_max_clamp: null
    log_prob_min_clamp: null
    use_policy_gradient: false
    policy_loss_mode: vanilla
    clip_ratio: 0.2
    clip_ratio_low: 0.2
    clip_ratio_high: 0.2
  fsdp_config:
    fsdp_size: -1
    reshard_after_forward: true
    forward_prefetch: false
    param_offload: false
    offload_policy: false
trainer:
  seed: 0
  total_epochs: 30
  total_training_steps: 4
  critic_warmup: 0
  max_skipped_updates: 3
  val_before_train: true
  test_freq: -1
  val_only: false
  metric_for_best_model: null
  greater_is_better: true
  project_name: picoverl
  experiment_name: run
  default_local_dir: colocate_async
  rollout_data_dir: null
  export_dtype: float32
  validation_data_dir: null
  logger:
  - console
  log_val_generations: 0
  save_freq: 2
  max_actor_ckpt_to_keep: null
  resume_mode: auto
  resume_from_path: null
  nnodes: null
  n_gpus_per_node: null
  nccl_timeout: 7200
  v1:
    trainer_mode: colocate_async
    colocate_async:
      num_warmup_batches: 1.0
    separate_async:
      num_warmup_batches: 1.0
      parameter_sync_step: 4
    sampler:
      max_off_policy_threshold: 8
      max_off_policy_strategy: drop
global_profiler:
  steps: []
  save_path: outputs/profile
skip:
  rollout:
    enable: false
    dump_dir: ~/.verl/rollout_dump
    steps: []
    action: cache
