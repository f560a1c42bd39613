purpose: the claim itself, Qwen2.5-7B on GSM8K
arms: [kl_ppo, no_kl, grpo]
seeds: 3
# By arithmetic; neither has been run. They change no batch size, and so not the maths. fit= finds others.
smaller_machines:
  4 GPUs of 80 GB: hardware.ranks=4 rollout.memory_share=0.6 micro_batch=16
  8 GPUs of 40 GB: hardware.gpu_memory_gb=40 rollout.memory_share=0.6 micro_batch=8 critic.max_tokens=8192
report:
  question: Does PPO with KL take Qwen2.5-7B from 36% to 56% on GSM8K?
  sections: [accuracy]
  about_the_post: true
