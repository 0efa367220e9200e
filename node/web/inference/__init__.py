"""Generation, and the HTTP API over a model whose layers are elsewhere. It runs on the caller."""
