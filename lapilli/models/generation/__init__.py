"""Text generation: one decoder, its checkpoints, its tokenizers, and the loop around it."""
