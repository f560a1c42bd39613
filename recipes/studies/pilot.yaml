# The model, the examples and the length limit were chosen on dev: see results/reference/README.md.
purpose: a real pretrained model on a slice of GSM8K, through vLLM and packing as in the study 'paper'
arms: [kl_ppo, no_kl, grpo]
seeds: 1
recipe:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  data:
    train: 16
    dev: 8
    test: 128
    shots: 2
  format_score: 0.1 # the model is right on too few problems for the strict reward alone to give a signal
  epochs: 1
  batch_size: 4
  micro_batch: 2
  actor:
    mini_batch: 2
  critic:
    mini_batch: 4
    max_tokens: 1024
  grpo:
    samples: 3
  rollout:
    engine: vllm
    max_response_tokens: 160
    tensor_parallel: 1
    memory_share: 0.12
  kl:
    horizon: null
  running:
    samples: 0 # on 2 cores they would take longer than the training
  hardware:
    device: cpu
    ranks: 1
    gpu_memory_gb: 0
    host_memory_gb: 20
  verl:
    actor_rollout_ref.rollout.max_num_batched_tokens: 1024 # a small first pass fills the prefix cache for the rest
report:
  question: Does a small pretrained model learn from a few steps on GSM8K?
  sections: [accuracy]
  about_the_post: true
