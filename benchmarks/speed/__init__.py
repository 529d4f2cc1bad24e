"""Speed and memory, each beside its baseline: python -m benchmarks.speed"""
