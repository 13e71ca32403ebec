"""`lapilli bench --card`: one card against its own limits, and against PyTorch."""
