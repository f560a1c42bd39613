purpose: a real pretrained model on a small slice of GSM8K, too short to learn much
arms: [kl_ppo, no_kl, grpo]
seeds: 1
recipe:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  data:
    train: 16
    dev: 8
    test: 32
  epochs: 1
  batch_size: 4
  micro_batch: 2
  packing: false
  actor:
    mini_batch: 2
  critic:
    mini_batch: 4
    max_tokens: 1024
  rollout:
    max_response_tokens: 192
    tensor_parallel: 1
  kl:
    horizon: null
  hardware:
    device: cpu
    ranks: 1
    gpu_memory_gb: 0
    host_memory_gb: 20
