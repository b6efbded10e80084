# verl's name for the root file of SFT. These two choices bring in sft_defaults.yaml.
defaults:
  - engine: fsdp
  - optim: fsdp
