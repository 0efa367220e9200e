"""A private network has no chain. Its first verifier keeps the log, and the members query it."""
