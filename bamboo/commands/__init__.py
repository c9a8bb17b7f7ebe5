"""The commands that use a trained model: predict, slim and export."""
