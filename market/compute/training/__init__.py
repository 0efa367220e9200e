"""Training tasks: data, local steps, compression and the merge."""
