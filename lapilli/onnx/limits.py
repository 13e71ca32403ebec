"""How large and how deep a model may be. Each limit is checked before the memory is taken."""

MODEL_BYTES = 2**31 - 1  # protobuf's own limit; larger weights go in external data files
NESTING = 24  # of subgraphs and functions together
NODES = 200_000  # after functions are expanded
FOLDED_BYTES = 2**30  # in all that the host computes, beyond a few times the model's own weights
RESIZE_WEIGHTS = 2**24  # along one axis
