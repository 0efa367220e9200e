"""A model's graph as it travels, and the interpreter that runs a stranger's graph."""
