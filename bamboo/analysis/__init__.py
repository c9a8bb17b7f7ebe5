"""What analyze.py builds on: inputs, per-layer statistics, --watch and the further figures."""
