"""Block-ELL matrices: their conversions, their files, and their use as an operand."""
