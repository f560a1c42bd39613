# What the post says, by recipe key; verl.<key> is a key of verl's config. This file sets nothing: a report compares
# it with the config in each run's record, and lists every difference. `post: null` means that the post is silent.
# `why` is a note beside the difference. It is shown only for arms that have the settings under `when`.
model.name: {post: Qwen/Qwen2.5-7B}
data.name: {post: gsm8k}
data.train:
  post: 7473
  why: The rest is held out as dev, and 7,168 is a whole number of batches.
  when: {data.name: gsm8k, data.train: 7168, data.dev: 305, data.skip_remainder: false}
algorithm: {post: ppo}
epochs: {post: 20}
batch_size: {post: 1024}
micro_batch: {post: 32}
engine: {post: fsdp2}
hardware.device: {post: cuda}
hardware.ranks: {post: 8}
actor.mini_batch: {post: 256}
critic.mini_batch:
  post: 640
  why: An overlap of 0.4 would pad each batch of 1,024 to 1,280. Only 0.5 needs no padding.
  when: {batch_size: 1024, actor.mini_batch: 256, critic.mini_batch: 512}
critic.device_share: {post: separate groups, why: verl has no such setting. The throughput sweep compares ours.}
actor.lr: {post: null, why: "At full size, verl's default.", when: {actor.lr: 1.0e-6}}
critic.lr: {post: null, why: "At full size, verl's default.", when: {critic.lr: 1.0e-5}}
rollout.max_response_tokens: {post: null}
rollout.tensor_parallel: {post: 2}
rollout.memory_share: {post: 0.75}
packing:
  post: in the last phase
  why: The key that the post names does not exist. GPUs pack throughout.
  when: {packing: true, hardware.device: cuda}
kl.placement: {post: reward}
kl.estimator: {post: low_var_kl}
kl.coef: {post: 0.001}
kl.schedule: {post: phased}
kl.target: {post: 0.02}
kl.warmup_share: {post: 0.1}
kl.acceleration_scale: {post: 0.5}
kl.acceleration_share: {post: null, why: The post gives its last phase no start.}
verl.algorithm.kl_ctrl.horizon:
  post: 5000
  why: It counts sequences, so small studies scale it to their length.
  when: {kl.horizon: null}
verl.algorithm.use_kl_in_reward: {post: false, why: Without this switch the post's coefficient does nothing.}
verl.critic.fsdp.optimizer_offload:
  post: false
  why: With the actor's. By arithmetic the recipe would not fit 80 GB otherwise; the maths is unchanged.
  when: {model.name: Qwen/Qwen2.5-7B}
verl.actor_rollout_ref.actor.entropy_from_logits_with_chunking: {post: false, why: It saves memory and changes no result.}
guard.mode: {post: enforce}
guard.watch:
  post: null
  why: Healthy public runs pass the limit in KL to the reference within 40 steps.
  when: {guard.watch: ppo_kl, guard.limit: 0.05}
guard.limit: {post: 0.05}
guard.lr_scale: {post: 0.1}
guard.max_rollbacks: {post: null}
guard.last_resort: {post: grpo, why: "A run that falls back is no longer PPO, so this is opt-in."}
