"""The `lapilli` command."""
