"""The progress of a job that writes a file, from which the same job can go on."""
