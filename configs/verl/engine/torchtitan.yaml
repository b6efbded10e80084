# engine=torchtitan, in verl's SFT command.
strategy: torchtitan
