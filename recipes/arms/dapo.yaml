# DAPO (Yu et al., 2025), which has no KL term. Its penalty on long answers is left out, so all arms share one reward.
algorithm: dapo
kl: {placement: none, schedule: fixed}
