"""Virtual GPUs: NumPy arrays that obey CuPy's rules about devices."""
