"""This package generates text and serves HTTP on the poster's machine, for a model on miners."""
