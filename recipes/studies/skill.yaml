# The settings were chosen on dev: see results/reference/README.md.
purpose: SmolLM2-135M-Instruct learns to pick the smallest of six numbers, from 1,024 samples
arms: [grpo, kl_ppo, no_kl, random_reward]
seeds: 3
recipe:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  data:
    name: smallest
    train: 128
    dev: 100
    test: 500
    max_prompt_tokens: 128
    shots: 1
    system: Answer briefly.
    prompt: "{question}"
  epochs: 1
  batch_size: 16
  micro_batch: 64
  packing: false
  precision: float32
  arithmetic: portable
  lora:
    rank: 16
    alpha: 32
  actor:
    lr: 3.0e-4
    mini_batch: 8
  critic:
    lr: 1.0e-4
    mini_batch: 4
    max_tokens: 16384
    head_std: 1.0e-6
  grpo:
    samples: 8
  rollout:
    max_response_tokens: 8
    tensor_parallel: 1
    memory_share: 0.3
  kl:
    horizon: null
  guard:
    mode: observe # a rollback would draw further samples
  running:
    start_minutes: 15
    stall_minutes: 15
    baseline_shots: 0
    samples: 8
    export_problems: 32
    threads: 1 # runs go side by side, and their bits do not depend on the machine's cores
  hardware:
    device: cpu
    ranks: 1
    gpu_memory_gb: 0
    host_memory_gb: 8
  verl:
    actor_rollout_ref.rollout.n: 8 # every algorithm draws as many samples
variants:
  grpo: {arm: grpo}
  kl_ppo: {arm: kl_ppo}
  no_kl: {arm: no_kl}
  random_reward: {arm: grpo, recipe: {reward: random}}
  # Only by name.
  dr_grpo: {arm: dr_grpo}
  rloo: {arm: rloo}
  reinforce_pp: {arm: reinforce_pp}
  dapo_unfiltered: # DAPO replaces the groups that have no signal, and so would draw more samples than the others
    arm: dapo
    recipe: {label: DAPO without dynamic sampling, verl: {algorithm.filter_groups.enable: false}}
report:
  question: Does a real model learn a real skill?
  sections: [accuracy, rewards, sampled, transfer]
