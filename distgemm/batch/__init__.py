"""Job files: many jobs on one cluster."""
