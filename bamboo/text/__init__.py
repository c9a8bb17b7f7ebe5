"""From text files and tables to batches of token ids."""
