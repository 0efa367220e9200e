"""Stages: slices of one model, each of which answers its caller's forward, backward and step."""
