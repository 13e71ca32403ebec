"""Ops that rearrange elements: views, joins, repeats and padding."""
