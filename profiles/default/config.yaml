quiet: [host]
# Not params: they carry folders, which change no result. A changed recipe is refused before any job starts.
# Not input: when a job runs only because its list of inputs changed, Snakemake skips the jobs that wait for it.
rerun-triggers: [mtime]
rerun-incomplete: true
# Snakemake's lock outlives kill -9. Each run has a lock of its own that does not.
nolock: true
# The default solver is a separate program, and it would not keep the runs in the plan's order.
scheduler: greedy
