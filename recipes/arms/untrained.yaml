# The starting model, evaluated as a run would before its first step.
eval_only: true
