"""A private network with no chain: its first verifier keeps the log, and members ask it."""
