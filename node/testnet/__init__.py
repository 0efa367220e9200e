"""A testnet runs a real chain, the real contracts and real nodes on one machine, on loopback."""
