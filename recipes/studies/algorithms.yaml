purpose: which algorithm learns most, by steps and by samples
base: mini
seeds: 5
arms: [kl_ppo, grpo, grpo_no_kl, dr_grpo, rloo, reinforce_pp, dapo]
report:
  question: Which algorithm learns most, by steps and by samples?
  sections: [comparison, equal_samples]
