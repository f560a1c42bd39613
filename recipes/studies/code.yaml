purpose: the post's recipe on MBPP, with its KL target for code
arms: [kl_ppo, no_kl]
seeds: 3
recipe:
  data:
    name: mbpp
    train: 384
    dev: 90
    test: 500
    max_prompt_tokens: 4096
  batch_size: 128
  micro_batch: 8
  actor:
    mini_batch: 32
  critic:
    mini_batch: 64
  kl:
    target: 0.025
    horizon: null
report:
  question: What does the post's recipe for code teach on MBPP?
  sections: [accuracy, strict_against_lenient]
  departures_from: paper
  reasons:
    data.name: The post gives a target for code, and names no data set.
    data.grader: MBPP's answers are graded by its tests.
    data.train: &size MBPP's own split.
    data.dev: *size
    data.test: *size
    data.max_prompt_tokens: A prompt shows the tests, and a few of those are long.
    batch_size: &batch The post's batch is larger than MBPP's training split. The mini-batches keep their shares.
    actor.mini_batch: *batch
    critic.mini_batch: *batch
    micro_batch: *batch
    kl.target: The post's, for code.
    kl.horizon: Scaled to the run, so that the coefficient can rise as far as in paper.
