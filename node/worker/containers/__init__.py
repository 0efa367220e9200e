"""Nodes that opt in run container jobs through the command line of podman or Docker."""
