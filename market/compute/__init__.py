"""What a worker runs. It holds none of the poster's own code."""
