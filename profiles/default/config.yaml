# The jobs report their own progress. Not 'all', which would hide Snakemake's errors too.
quiet: [rules, host, reason, progress]
# Not params: they carry folders, which change no result. A changed recipe is refused before any job starts.
rerun-triggers: [mtime, input]
rerun-incomplete: true
# Snakemake's lock outlives kill -9. Each run has a lock of its own that does not.
nolock: true
# The default solver is a separate program, and one job at a time leaves it nothing to solve.
scheduler: greedy
