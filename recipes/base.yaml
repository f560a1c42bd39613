# The post's recipe, as this project reads it (docs/method.md). Studies and arms state only their differences.
# Each key is described in src/klrepro/spec/recipe.py.
model:
  name: Qwen/Qwen2.5-7B
  revision: d149729398750b98c0af14eb82c78cfe92750796
  stop_tokens: ["<|endoftext|>", "<|im_end|>"]
  chat_template_arguments: {}

data:
  name: gsm8k
  train: 7168
  dev: 305
  test: 1319
  max_prompt_tokens: 512
  skip_remainder: false
  shots: 0
  prompt: verl
  system: null
  grader: number
  skip_faulty: false
  source: null
  test_source: null
  question_column: question
  answer_column: answer
  solution_column: null

label: null
algorithm: ppo
advantage: null
loss: null
parameters: {}
eval_only: false
epochs: 20
batch_size: 1024
micro_batch: 32
engine: fsdp2
packing: true
precision: auto
arithmetic: auto
reward: strict
format_score: 0.0
save_every: null
eval_every: null

actor:
  lr: 1.0e-6
  mini_batch: 256
  entropy_bonus: 0.0

critic:
  lr: 1.0e-5
  mini_batch: 512 # "overlap" 0.5; the post's 0.4 would pad every batch
  max_tokens: 16384
  device_share: 0.0
  head_std: null

lora:
  rank: 0
  alpha: 16

grpo:
  samples: 5

rollout:
  engine: auto
  max_response_tokens: 1024
  tensor_parallel: 2
  memory_share: 0.75

kl:
  placement: reward
  estimator: low_var_kl
  coef: 0.001
  schedule: phased
  target: 0.02
  horizon: 5000
  warmup_share: 0.1
  acceleration_share: 0.1
  acceleration_scale: 0.5

guard:
  mode: enforce
  watch: ppo_kl # healthy public runs pass 0.05 in KL to the reference within 40 steps
  limit: 0.05
  lr_scale: 0.1 # the post's 1e-7
  max_rollbacks: 2
  last_resort: stop

running:
  keep_checkpoints: false
  tensorboard: true
  profile_steps: []
  start_minutes: 60
  stall_minutes: 45
  max_restarts: 2
  max_save_share: 0.1
  baseline_shots: 4
  samples: 4
  transfer: true
  export_problems: null
  hide_test: false
  threads: null
  dynamic_batches: auto
  offload_optimizers: auto
  fused_kernels: null
  attention: auto
  gradient_checkpointing: auto
  shared_prefixes: auto
  concurrent_answers: null
  vllm_runner: auto
  fork_workers: true

hardware:
  device: cuda
  ranks: 8
  nodes: 1
  gpu_memory_gb: 80
  host_memory_gb: 400 # most of it pinned, for both optimizers and the reference

verl: {}
