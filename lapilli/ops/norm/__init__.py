"""The norms, their gradients, and softmax."""
