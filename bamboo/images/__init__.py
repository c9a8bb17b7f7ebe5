"""Image data: from files and arrays to batches of tensors."""
