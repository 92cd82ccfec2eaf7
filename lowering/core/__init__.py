"""What every rule works with: its state, fragments, addresses and kernel parameters."""
