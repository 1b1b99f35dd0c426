"""The kinds of operand and result that other libraries define."""
