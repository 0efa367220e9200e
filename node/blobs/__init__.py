"""Storing a job's blobs, and moving them between nodes."""
