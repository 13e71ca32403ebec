"""Lowerings that exist only for software drivers. The families know nothing of them."""
