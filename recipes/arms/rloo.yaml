# RLOO (Ahmadian et al., 2024), with k1 in the reward.
algorithm: rloo
kl: {estimator: kl, schedule: fixed}
