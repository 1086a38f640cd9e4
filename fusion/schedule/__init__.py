"""The scheduling primitives, and the data that they record on the graph."""
