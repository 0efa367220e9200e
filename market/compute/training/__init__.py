"""This package runs training tasks: their data, local steps, compression and merge."""
