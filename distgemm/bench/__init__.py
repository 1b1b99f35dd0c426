"""distgemm beside the floor that the hardware sets and beside its peers, in one run."""
