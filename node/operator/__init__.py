"""What a node's operator configures, checks and collects."""
