# REINFORCE++ (Hu, 2025): one sample a prompt, no critic, and k1 in the reward.
algorithm: reinforce_pp
kl: {estimator: kl, schedule: fixed}
