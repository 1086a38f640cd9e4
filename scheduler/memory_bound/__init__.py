"""The schedulers of segments without a matrix product."""
