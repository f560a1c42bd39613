"""`klrepro leaderboard`: which arms are entries of the benchmark, and how they rank."""
