purpose: the claim itself, Qwen2.5-7B on GSM8K
arms: [kl_ppo, no_kl, grpo]
seeds: 3
