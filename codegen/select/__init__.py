"""Instruction selection: the loads, stores and instructions that compute each tensor."""
