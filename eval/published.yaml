# Other people's GSM8K scores, in percent, which reports show for comparison. None was measured here.
- {model: Qwen2.5-7B, what: "the post's claim, before training", score: 36, source: "blog.hotdry.top, 2025-11-30"}
- {model: Qwen2.5-7B, what: "the post's claim, after PPO", score: 56, source: "blog.hotdry.top, 2025-11-30"}
- {model: Qwen2.5-7B, what: its makers' score, score: 85.4, source: Qwen's blog on Qwen2.5}
- {model: Qwen2.5-7B-Instruct, what: its makers' score, score: 91.6, source: Qwen's blog on Qwen2.5}
- {model: Qwen2.5-0.5B-Instruct, what: its makers' score, score: 49.6, source: Qwen's blog on Qwen2.5}
- model: Qwen2.5-0.5B-Instruct
  what: listed as the starting score; it is Qwen2-0.5B's, and was later corrected
  score: 36.4
  source: verl, docs/algo/ppo.md and commit cb18db8ec
- {model: Qwen2.5-0.5B-Instruct, what: after PPO, score: 56.7, source: "verl, docs/algo/ppo.md"}
- model: Qwen2.5-0.5B-Instruct
  what: the strict score before training, in the log of that PPO run
  score: 0.08
  source: eric-haibin-lin/verl-data
