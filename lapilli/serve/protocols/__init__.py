"""One file for each protocol that generates text: its request's fields, and its reply."""
