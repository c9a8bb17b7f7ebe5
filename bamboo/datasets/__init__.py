"""What all datasets share: splits, tables, labels, hashes and metrics."""
