purpose: the 0.5B model from which the post's numbers seem to come, on GSM8K
arms: [kl_ppo, no_kl, grpo, verl_baseline]
seeds: 3
recipe:
  model:
    name: Qwen/Qwen2.5-0.5B-Instruct
    revision: 7ae557604adf67be50417f59c2c2f167def9a775
  micro_batch: 8
  critic:
    max_tokens: 8192
  rollout:
    tensor_parallel: 1
    memory_share: 0.5
  hardware:
    ranks: 1
    gpu_memory_gb: 24
    host_memory_gb: 36
report:
  question: Are the post's numbers those of Qwen2.5-0.5B-Instruct?
  sections: [accuracy]
  about_the_post: true
