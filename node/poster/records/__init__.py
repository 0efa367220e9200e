"""What a poster stores about its jobs, and the summaries that are made from that."""
