"""Which samples an epoch delivers: indices, samplers, epochs and the saved state."""
