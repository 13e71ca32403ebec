"""From an op and its layouts to dispatches. Nothing here needs an open device."""
