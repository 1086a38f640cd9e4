"""The graph: its tensors and nodes, and the tools that walk, rewrite, check and print it."""
