"""The steps of the optimisers, each of which updates a parameter and its state in one pass."""
