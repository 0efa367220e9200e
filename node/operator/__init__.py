"""An operator uses this package to configure and check a node, and to collect its pay."""
