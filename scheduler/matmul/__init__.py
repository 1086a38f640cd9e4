"""The matmul scheduler: one recipe for every layout, type and architecture."""
