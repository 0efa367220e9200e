"""This package defines a model's graph as it travels, and runs a stranger's graph."""
