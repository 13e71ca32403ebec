"""What every layer may use: errors, settings and a few small utilities."""
