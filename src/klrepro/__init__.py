"""A reproducible test of one claim about KL-regularised PPO in verl."""
