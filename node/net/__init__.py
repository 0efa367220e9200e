"""This package runs a node's libp2p network: identities, requests, relays, the DHT and gossip."""
