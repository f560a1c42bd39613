# grpo without its KL term.
algorithm: grpo
kl: {placement: none, schedule: fixed}
