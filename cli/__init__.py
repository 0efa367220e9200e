"""The command line parses flags, calls the other packages and shows their results."""
