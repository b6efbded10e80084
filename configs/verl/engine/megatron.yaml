# engine=megatron, in verl's SFT command.
strategy: megatron
