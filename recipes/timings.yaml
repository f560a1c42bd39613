# What `klrepro plan` assumes until this machine has finished a run or a smoke test of the same kind.
# Seconds are for a step of 1,024 sequences on that many devices, and are scaled by sequences.
# A save rate of 0.68 GB a second is 91 GB in 134 s, the median of the Qwen2-7B GPG log in diqiuzhuanzhuan/verldata.
Qwen/Qwen2.5-7B:
  device: cuda
  ranks: 8
  ppo_seconds: 38
  grpo_seconds: 32.5
  save_gb_per_second: 0.68
  # Assumed, for one card of 24 GB: 50 answers at a time, and 15 GB of weights read 20 times a second.
  evaluation: {answer_tokens: 400, tokens_per_second: 1000, start_seconds: 120}
  source: public logs of 7B models on 8 GPUs (PPO 38 s a step; GRPO with 5 samples 145 to 180 s), without start-up or evaluation
Qwen/Qwen2.5-0.5B-Instruct:
  device: cuda
  ranks: 1
  ppo_seconds: 264.8
  grpo_seconds: 176
  save_gb_per_second: 0.68
  source: the public log of this model on one GPU (66 s for 256 sequences; 44 s without the critic's stages), without start-up or evaluation
mini:
  device: cpu
  ranks: 1
  ppo_seconds: 90
  grpo_seconds: 36
  source: whole runs on one AMD EPYC core each, with their start-up and evaluations
HuggingFaceTB/SmolLM2-135M-Instruct:
  device: cpu
  ranks: 1
  ppo_seconds: 70800
  grpo_seconds: 29100
  source: whole runs on 2 cores of a 2 GHz Xeon, with their start-up and evaluations
