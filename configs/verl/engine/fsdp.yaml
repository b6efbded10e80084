# engine=fsdp, in verl's SFT command.
strategy: fsdp
