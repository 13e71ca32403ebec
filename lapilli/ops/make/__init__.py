"""Ops that make a matrix from nothing: constants, ranges and random numbers."""
