# The claim needs a start of 36%, so a start that is clearly another settles it.
purpose: the score before training
arms: [untrained]
seeds: 1 # greedy answers have no seed
recipe:
  rollout:
    tensor_parallel: 1
    memory_share: 0.85 # no trainer shares the card
  running: {samples: 0, transfer: false} # no verdict needs them
  hardware:
    ranks: 1
    gpu_memory_gb: 24
    host_memory_gb: 16
report:
  question: What does the model score before training?
  about_the_post: true
