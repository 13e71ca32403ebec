"""An open device: its memory, its compiled shaders, and the queue of work."""
