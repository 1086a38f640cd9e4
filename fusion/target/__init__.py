"""The description of a GPU: its limits, its features and its MMA atoms."""
