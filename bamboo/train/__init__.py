"""What every training loop needs, whatever its model, objective and data."""
