"""This package defines programs of exact primitives, and builds, checks and runs them."""
