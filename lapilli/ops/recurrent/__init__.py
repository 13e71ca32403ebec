"""Recurrent layers: ops that carry a state for each sequence from one call to the next."""
