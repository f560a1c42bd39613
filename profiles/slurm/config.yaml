# snakemake --profile profiles/slurm reproduce --config study=NAME
# Each run is one job on one node, and asks for what its recipe needs. docs/gpus.md says how to change that.
executor: slurm
jobs: 16
cores: 1024 # only a ceiling on a job's threads
# A preempted job goes back into the queue, and one that failed or ran out of time is submitted again.
# Either way the run continues from its checkpoint, and a job that left a new one does not count as a retry.
slurm-requeue: true
retries: 3
latency-wait: 60
