# As in verl's GRPO example: several samples a prompt, no critic, and a fixed KL term in the loss.
algorithm: grpo
kl:
  placement: loss
  schedule: fixed
