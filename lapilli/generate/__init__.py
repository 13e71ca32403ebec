"""Text generation: one scheduler over one paged cache, with one sampler."""
