# The files in this folder stand in for verl's, for a project that names them and lacks verl.
defaults:
  - ppo_trainer
