"""Hugging Face models: download, conversion to Bamboo checkpoints, and export."""
