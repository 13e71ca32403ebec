"""Texts, arrays and vectors in files, as people save them."""
