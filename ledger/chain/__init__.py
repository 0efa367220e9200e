"""This package connects to a chain, reads its contracts and sends transactions."""
