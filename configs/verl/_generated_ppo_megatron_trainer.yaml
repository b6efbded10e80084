# verl's name for the root file with model_engine=megatron.
defaults:
  - ppo_trainer
  - override model_engine: megatron
