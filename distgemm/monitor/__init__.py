"""Showing jobs to people. Everything here is fed by events alone."""
