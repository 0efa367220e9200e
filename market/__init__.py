"""The market's rules, settings and computation, with no sockets, chain or database."""
