# verl's name for the root file with model_engine=veomni.
defaults:
  - ppo_trainer
  - override model_engine: veomni
