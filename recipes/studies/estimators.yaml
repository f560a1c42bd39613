# The coefficient is 500 times the post's, so that a term which can pull shows that it does.
purpose: which KL estimators, in the reward or in the loss, hold the policy near its start
base: mini
seeds: 3
recipe:
  guard.mode: observe # a rollback lowers the learning rate, and KL with it
variants:
  no_kl: {arm: no_kl}
  kl_ppo: {arm: kl_ppo}
  k1_in_reward: {arm: kl_ppo, recipe: {kl: {estimator: k1, placement: reward, coef: 0.5, schedule: fixed}}}
  k3_in_reward: {arm: kl_ppo, recipe: {kl: {estimator: k3, placement: reward, coef: 0.5, schedule: fixed}}}
  k1_in_loss: {arm: kl_ppo, recipe: {kl: {estimator: k1, placement: loss, coef: 0.5, schedule: fixed}}}
  k3_in_loss: {arm: kl_ppo, recipe: {kl: {estimator: k3, placement: loss, coef: 0.5, schedule: fixed}}}
  k3_plus_in_loss: {arm: kl_ppo, recipe: {kl: {estimator: k3+, placement: loss, coef: 0.5, schedule: fixed}}}
report:
  question: Which KL terms pull, and does the post's?
  sections: [kl_pull]
