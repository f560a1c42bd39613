# Built to be learnable. The settings were chosen on dev with seeds from 1001 up, which are never reported.
purpose: a tiny Qwen2 on generated word problems (not GSM8K), to show that the trainer learns
arms: [kl_ppo, no_kl, grpo]
seeds: 1
recipe:
  model:
    name: mini
  data:
    name: generated
    train: 256
    dev: 64
    test: 256
    max_prompt_tokens: 64
  epochs: 4
  batch_size: 64
  micro_batch: 16
  packing: false
  eval_every: 3 # PPO at step 15 has drawn as many samples as GRPO at step 3
  actor:
    lr: 1.0e-4
    mini_batch: 16
  critic:
    lr: 1.0e-3
    mini_batch: 32
  rollout:
    max_response_tokens: 32
    tensor_parallel: 1
    memory_share: 0.3
  kl:
    horizon: null
  running:
    start_minutes: 15
    stall_minutes: 5
    max_save_share: 1 # or where a rollback goes would depend on the speed of the disk
    baseline_shots: 0 # the model was never taught a chat of several turns
    threads: 1 # so small a model gains more from runs side by side
  hardware:
    device: cpu
    ranks: 1
    gpu_memory_gb: 0
    host_memory_gb: 8
report:
  question: Does the trainer teach a tiny model generated word problems (not GSM8K)?
  sections: [accuracy, equal_samples]
  about_the_post: true
