# kl_ppo with a coefficient of 0 throughout. KL to the reference is still measured.
kl:
  placement: none
