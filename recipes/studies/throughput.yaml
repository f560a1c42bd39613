purpose: speed and memory by engine, packing and placement of the critic
base: mini
seeds: 1
recipe:
  epochs: 2
for_base:
  pilot: {epochs: 1}
  mini: {hardware.ranks: 2, hardware.host_memory_gb: 12, micro_batch: 8}
variants:
  fsdp1_unpacked: {arm: kl_ppo, recipe: {engine: fsdp, packing: false}}
  # Tells the engine's effect from packing's, and is what separate_groups is compared with on a CPU.
  fsdp2_unpacked: {arm: kl_ppo, recipe: {engine: fsdp2, packing: false}}
  fsdp2_packed: {arm: kl_ppo, recipe: {engine: fsdp2, packing: true}}
  separate_groups: {arm: kl_ppo, recipe: {critic.device_share: 0.5}}
  megatron: {arm: kl_ppo, recipe: {engine: megatron}}
report:
  question: Which engine and placement is fastest?
  sections: [throughput]
