"""The lowering passes, which `lower.PASSES` lists in order."""
