purpose: what the KL target, the KL estimator and the guard's choice of KL change
base: mini
seeds: 3
variants:
  target_0.015: {arm: kl_ppo, recipe: {kl.target: 0.015}}
  target_0.02: {arm: kl_ppo, recipe: {kl.target: 0.02}}
  target_0.025: {arm: kl_ppo, recipe: {kl.target: 0.025}}
  guard_on_reference: {arm: kl_ppo, recipe: {guard.watch: reference_kl}}
  estimator_kl: {arm: kl_ppo, recipe: {kl.estimator: kl}}
  # The post's term hardly pulls, so its controller has nothing to steer with. k1 in the reward does pull.
  k1_target_0.015: {arm: kl_ppo_k1, recipe: {kl.coef: 0.3, kl.target: 0.015}}
  k1_target_0.02: {arm: kl_ppo_k1, recipe: {kl.coef: 0.3, kl.target: 0.02}}
  k1_target_0.025: {arm: kl_ppo_k1, recipe: {kl.coef: 0.3, kl.target: 0.025}}
  no_kl: {arm: no_kl}
report:
  question: Does the KL target matter?
  sections: [kl_target]
  about_the_post: true
