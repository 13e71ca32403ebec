"""Reductions and running sums, and the teams that every row kernel works in."""
