"""How to cut an operation: pure functions of shapes and hardware."""
