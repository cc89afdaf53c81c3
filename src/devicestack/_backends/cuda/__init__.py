"""Real GPUs, through CuPy or through PyTorch alone. No other package imports CuPy."""
