"""This package takes a job from its file to a stored job that runs."""
