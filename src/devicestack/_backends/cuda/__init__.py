"""The CuPy backend: the only code that imports CuPy."""
