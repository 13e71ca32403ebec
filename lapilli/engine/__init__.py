"""Matrices, engines, contracts, plans, scheduling and the shader compiler."""
