"""HTTP: the server, Prometheus metrics and the dashboard. Import its modules only when needed."""
