"""One file for each family of models: its config, its modules, and its tensors' names in files."""
