# "Overlap" is the actor's mini-batch over the critic's. A batch of ten actor mini-batches takes all three ratios
# without padding. It does not divide the training set, so each epoch skips some problems.
purpose: what the post's "overlap", the actor's mini-batch over the critic's, changes
base: mini
seeds: 3
recipe:
  data.skip_remainder: true
  batch_size: 1280
  actor.mini_batch: 128
  critic.mini_batch: 128 # before each variant's scale
for_base:
  paper: {micro_batch: 16}
  pilot: {data.train: 48, batch_size: 40, actor.mini_batch: 4, critic.mini_batch: 4}
  mini: {batch_size: 80, actor.mini_batch: 8, critic.mini_batch: 8, micro_batch: 8}
variants:
  overlap_0.1: {arm: kl_ppo, scale: {critic.mini_batch: 10}}
  overlap_0.4: {arm: kl_ppo, scale: {critic.mini_batch: 2.5}}
  overlap_0.8: {arm: kl_ppo, scale: {critic.mini_batch: 1.25}}
report:
  question: What does the post's "overlap" change?
  sections: [overlap]
  about_the_post: true
