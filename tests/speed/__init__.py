"""The rows of tests/benchmark.py, and the peers and timers that they use."""
