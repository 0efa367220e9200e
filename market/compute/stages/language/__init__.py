"""Causal language models, which a stage builds from a record of plain options."""
