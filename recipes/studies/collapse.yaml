# Ten seeds are the least for a verdict. `klrepro plan collapse --set base=paper` gives their chance of one.
purpose: how often PPO collapses with and without KL, when nothing steps in
base: mini
seeds: 10
arms: [kl_ppo, no_kl, kl_ppo_lr_x10, no_kl_lr_x10, kl_ppo_lr_x100, no_kl_lr_x100]
recipe:
  guard.mode: observe
variants:
  kl_ppo: {arm: kl_ppo}
  no_kl: {arm: no_kl}
  # Only by name. Over mini, about half of the runs without KL collapse at 4: see results/reference/README.md.
  kl_ppo_strong: {arm: kl_ppo, recipe: {kl: {estimator: k1, coef: 0.5, schedule: fixed}}}
  kl_ppo_strong_lr_x4: {arm: kl_ppo, scale: {actor.lr: 4}, recipe: {kl: {estimator: k1, coef: 0.5, schedule: fixed}}}
  no_kl_lr_x4: {arm: no_kl, scale: {actor.lr: 4}}
  kl_ppo_lr_x3: {arm: kl_ppo, scale: {actor.lr: 3}}
  no_kl_lr_x3: {arm: no_kl, scale: {actor.lr: 3}}
  kl_ppo_lr_x10: {arm: kl_ppo, scale: {actor.lr: 10}}
  no_kl_lr_x10: {arm: no_kl, scale: {actor.lr: 10}}
  kl_ppo_lr_x100: {arm: kl_ppo, scale: {actor.lr: 100}}
  no_kl_lr_x100: {arm: no_kl, scale: {actor.lr: 100}}
report:
  question: Does a KL term prevent collapse?
  sections: [collapse]
  about_the_post: true
