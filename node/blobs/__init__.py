"""This package stores a job's blobs, and moves them between nodes."""
