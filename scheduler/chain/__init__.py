"""The scheduler of chains: two products with pointwise work and reductions between them, as in attention."""
