"""Ops that put a row in order."""
