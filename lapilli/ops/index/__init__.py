"""Ops that pick entries by index."""
