# The settings of the public verl log that ends at 56.7% on Qwen2.5-0.5B-Instruct (docs/method.md).
epochs: 15
batch_size: 256
data:
  max_prompt_tokens: 1024
actor:
  mini_batch: 64
  entropy_bonus: 0.001
critic:
  mini_batch: 64
rollout:
  max_response_tokens: 512
kl:
  estimator: kl
  schedule: fixed
