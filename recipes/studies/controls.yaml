# Qwen models are reported to gain from rewards that say nothing of the answer (Shao et al., 2025).
# That paper credits the clipping of GRPO, so GRPO gets each reward too.
purpose: how much of the gain a reward for the format alone, or a random one, gives too
base: mini
seeds: 3
variants:
  true_reward: {arm: kl_ppo, recipe: {reward: strict, format_score: 0.0}}
  format_reward: {arm: kl_ppo, recipe: {reward: format}}
  random_reward: {arm: kl_ppo, recipe: {reward: random}}
  grpo_true_reward: {arm: grpo, recipe: {reward: strict, format_score: 0.0}}
  grpo_format_reward: {arm: grpo, recipe: {reward: format}}
  grpo_random_reward: {arm: grpo, recipe: {reward: random}}
report:
  question: How much of the gain does a reward give that does not know the answer?
  sections: [rewards]
