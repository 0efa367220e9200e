"""How a job gets from its file to a stored job that runs."""
