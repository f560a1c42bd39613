# PPO with the KL penalty in the reward: the base recipe as it stands.
