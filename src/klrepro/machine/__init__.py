"""GPUs, memory, processes and the software that is installed."""
