"""Speed and memory against their targets: ./run python -m benchmarks --gsm8k DIR [NAME...]"""
