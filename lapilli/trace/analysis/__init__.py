"""The debugger's verbs."""
