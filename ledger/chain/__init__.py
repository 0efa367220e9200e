"""The connection to a chain, its contracts, and the sending of transactions."""
