"""Mixtures of experts: routing, and the products of tokens with the experts that they chose."""
