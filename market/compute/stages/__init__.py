"""A stage is a slice of one model. It answers its caller's forward, backward and step calls."""
