"""This package says where a job's output goes, and how anyone checks it afterwards."""
