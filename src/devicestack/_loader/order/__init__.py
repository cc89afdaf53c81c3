"""Which samples a pass delivers: indices, samplers, epochs and the saved state."""
