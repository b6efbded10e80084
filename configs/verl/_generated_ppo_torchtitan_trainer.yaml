# verl's name for the root file with model_engine=torchtitan.
defaults:
  - ppo_trainer
  - override model_engine: torchtitan
