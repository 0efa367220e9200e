"""This package holds the log that stands in for a chain on a private network."""
