"""Where operands live, and how workers reach them."""
