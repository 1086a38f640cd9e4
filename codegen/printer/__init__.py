"""Prints a kernel as CUDA C++, or as its IR."""
