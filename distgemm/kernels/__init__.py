"""The steps of each operation, written once over any back end's calculator."""
