"""This package holds what a poster stores about its jobs, and the summaries made from that."""
