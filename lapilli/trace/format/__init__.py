"""What a trace is made of, and its file."""
