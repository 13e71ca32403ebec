"""The ops that capture makes of several others."""
