"""Cuts a fusion into segments, each of which one scheduler can take."""
