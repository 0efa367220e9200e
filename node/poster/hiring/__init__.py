"""A poster's auctions, and the leases that it holds."""
