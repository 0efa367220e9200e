"""This package serves the dashboard, metrics and inference. Import its modules only when needed."""
