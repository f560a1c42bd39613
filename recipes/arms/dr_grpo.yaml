# Dr. GRPO (Liu et al., 2025), which has no KL term.
algorithm: dr_grpo
kl: {placement: none, schedule: fixed}
