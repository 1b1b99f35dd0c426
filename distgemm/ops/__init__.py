"""What to compute: validated descriptions of operations, without data."""
