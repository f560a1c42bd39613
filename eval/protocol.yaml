# How the post's claims are judged. Every run records this file's hash.
confidence: 0.95

claims:
  accuracy: Qwen2.5-7B goes from 36% to 56% on GSM8K in 20 epochs
  collapse: Without KL the policy collapses three times as often
  speed: Training is 1.4 times as fast as with verl 0.2
  memory: There is 20% less redundant memory
  overlap_idle: Overlap under 0.2 leaves GPUs idle 30% of the time
  overlap_variance: Overlap over 0.6 raises the variance of KL
  health: A good run keeps its KL and its update time under set limits

# The strict, zero-shot, greedy test score before training and after the last epoch. "Reproduced" needs both
# intervals inside the tolerance; either one wholly outside it gives "not reproduced".
accuracy:
  study: paper
  arm: kl_ppo
  model: Qwen/Qwen2.5-7B
  dataset: gsm8k
  epochs: 20
  test_problems: 1319
  start: 0.36
  end: 0.56
  tolerance: 0.05

not_tested:
  collapse: It takes ten or more seeds an arm and a rule for collapse, which no study here has.
  speed: It compares two versions of verl, and only 0.9.1 is run here.
  memory: The post does not say what was measured.
  overlap_idle: No study here varies the overlap.
  overlap_variance: No study here varies the overlap.
  health: The post's two KL limits contradict each other, and its time limit holds only on A100s.
