# GSM8K with a calculator: torchrun train_ppo.py --config-path examples --config-name calculator
defaults:
  - ppo_trainer
  - override recipe: gsm8k_grpo
  - _self_
data:
  max_prompt_length: 768
  max_response_length: 1024
rollout:
  multi_turn:
    enable: true
    function_tool_path: examples/calculator.py
    max_assistant_turns: 6
trainer:
  experiment_name: calculator
