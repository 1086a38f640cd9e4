"""What is worked out from a scheduled fusion before the first lowering pass."""
