"""The fusion IR, the ops that build it and the primitives that schedule it."""
