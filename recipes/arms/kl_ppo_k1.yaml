# kl_ppo with k1 in the reward, whose expected gradient is that of KL. The post's k3 in the reward is not (docs/method.md).
kl:
  estimator: kl
