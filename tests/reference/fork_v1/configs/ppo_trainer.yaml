# The root file. Defaults stand on the fields in config.py, and wiring.yaml ties settings together.
defaults:
  - model_engine: dp
  - recipe: null
  - _self_
