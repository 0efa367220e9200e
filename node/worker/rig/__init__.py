"""A rig as one miner: sandboxed ranks that share each training step."""
