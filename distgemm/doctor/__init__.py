"""Checks of a machine or a cluster, each problem with its remedy."""
