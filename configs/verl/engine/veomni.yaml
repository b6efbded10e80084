# engine=veomni, in verl's SFT command.
strategy: veomni
